"""Compiles on a core that is to spare, while the ops go on running one by one.

A graph takes its program after a number of runs that is fixed beforehand, and waits if that is not
ready. Until then the cache knows nothing of it, so the clock decides nothing.
"""

import dataclasses
import functools

from torch_xlite.backends.portable import Backend, Compile
from torch_xlite.backends.program import Program
from torch_xlite.compiler import costs, tiers
from torch_xlite.compiler.cache import programs
from torch_xlite.ir.graph import Graph
from torch_xlite.runtime.workers import Job, Worker

MAX_RUNS = 64
MAX_ORDERS = 8


@dataclasses.dataclass
class _Order:
    job: Job[dict[Graph, Program]]
    runs: int
    """How many more go op by op."""


class Background:
    """One device's."""

    def __init__(self, name: str) -> None:
        self.orders: dict[tuple[Graph, Backend], _Order] = {}
        self.worker = Worker(name)

    def start(self, graph: Graph, backend: Backend) -> None:
        missing = tiers.missing(graph, backend)
        job = Job(lambda: {block: tiers.stored_or_new(block, backend) for block in missing})
        runs = sum(map(costs.price_of_graph, missing)) / costs.duration(graph)
        if len(self.orders) >= MAX_ORDERS:
            del self.orders[next(iter(self.orders))]
        self.orders[graph, backend] = _Order(job, min(MAX_RUNS, int(runs)))
        self.worker.submit(job)

    def count_run(self, graph: Graph, backend: Backend) -> Compile | None:
        """For a graph that was started: how to get its program, if that is due."""
        order = self.orders[graph, backend]
        order.runs -= 1
        return (
            functools.partial(_take, self.orders.pop((graph, backend))) if order.runs < 0 else None
        )


def _take(order: _Order, graph: Graph, backend: Backend) -> Program:
    """If the job has failed, this compiles again, and raises for the op at fault."""
    order.job.wait()
    for block, program in () if order.job.error else order.job.value.items():
        if programs.get(backend, block) is None:
            programs.add(backend, block, program)
    return tiers.compiled(graph, backend)
