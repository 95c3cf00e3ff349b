"""Steady steps on xlite and on its tuned peers, each in its own process. This is `make bench`.

It prints a table and writes the figures as JSON. It exits with 1 if xlite's result after three
steps differs from eager's, or if it has used a fallback.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from peers import PEERS, tuning
from workloads import WORKLOADS

Case = tuple[str, str, str]
"""A workload, its size, and its dtype."""
Row = dict[str, dict[str, Any]]
"""The figures of each peer."""

DTYPES = ("float32", "bfloat16")
BFLOAT16_TOLERANCE = 5e-2


class Worker(contextlib.AbstractContextManager):
    def __init__(self, peer: str, case: Case, caches: str, options: argparse.Namespace) -> None:
        environment = os.environ | (tuning(caches) if PEERS[peer].tuned else {})
        environment |= {"XLITE_CACHE_DIR": "", "TORCHINDUCTOR_CACHE_DIR": caches}
        if WORKLOADS[case[0]].kind != "decoding":  # It then has at once what a long run would.
            environment["XLITE_STRICT"] = "1"
        self.process = subprocess.Popen(
            [
                sys.executable,
                Path(__file__).with_name("worker.py"),
                peer,
                *case,
                options.peer_device,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )
        deadline = threading.Timer(options.patience, self.process.kill)
        deadline.start()
        self.figures = json.loads(self.process.stdout.readline() or "{}")
        deadline.cancel()

    def burst(self, seconds: float) -> list[float]:
        print(seconds, file=self.process.stdin, flush=True)
        self.figures |= json.loads(self.process.stdout.readline())
        return self.figures.pop("times")

    def __exit__(self, *_: object) -> None:
        self.process.communicate()


def cases(names: list[str], sizes: list[str], dtypes: Sequence[str] = DTYPES) -> Iterator[Case]:
    for name, size, dtype in itertools.product(names, sizes, dtypes):
        if dtype == "float32" or (WORKLOADS[name].bfloat16 and size == sizes[0]):
            yield name, size, dtype


def takes_part(name: str, case: Case) -> bool:
    peer = PEERS[name]
    suits = WORKLOADS[case[0]].kind in peer.kinds and (peer.bfloat16 or case[2] == "float32")
    return suits and importlib.util.find_spec(peer.module) is not None


def measured(
    group: Sequence[Case], caches: str, options: argparse.Namespace
) -> Iterator[tuple[Case, Row]]:
    """The workers of these cases start side by side. Nothing is timed until all have."""
    names = dict.fromkeys(["xlite", "eager", *options.peers])
    jobs = [(name, case) for case in group for name in names if takes_part(name, case)]
    tuning(caches)
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            started = pool.map(lambda job: Worker(*job, caches, options), jobs)
            workers = dict(zip(jobs, map(stack.enter_context, started)))
        for case in group:
            able = {name: w for (name, of), w in workers.items() if of == case and w.figures}
            yield case, measure(able, options)


def measure(workers: dict[str, Worker], options: argparse.Namespace) -> Row:
    """The figures of each peer. They take turns."""
    rounds = [
        {name: statistics.median(worker.burst(options.seconds)) for name, worker in workers.items()}
        for _ in range(options.rounds)
    ]
    times = {name: [each[name] for each in rounds] for name in workers}
    return {
        name: workers[name].figures | {"step": min(each), "spread": max(each) / min(each) - 1}
        for name, each in times.items()
    }


def is_right(case: Case, row: Row) -> bool:
    tolerance = max(WORKLOADS[case[0]].tolerance, BFLOAT16_TOLERANCE * (case[2] == "bfloat16"))
    agrees = math.isclose(row["xlite"]["result"], row["eager"]["result"], rel_tol=tolerance)
    return agrees and not row["xlite"]["fallbacks"]


def speedup(row: Row, peer: str | None = None) -> float:
    """Over that peer, or the fastest."""
    steps = (row[name]["step"] for name in ([peer] if peer else row.keys() - {"xlite"}))
    return min(steps) / row["xlite"]["step"]


def label(case: Case) -> str:
    return f"{case[0]}, {case[1]}" + ", bf16" * (case[2] == "bfloat16")


def line(case: Case, row: Row) -> str:
    ours, eager = row["xlite"], row["eager"]
    cells = [
        label(case) + ("" if is_right(case, row) else " **(wrong)**"),
        *(
            f"{float(format(row[name]['step'] * 1e3, '.3g')):g}" if name in row else ""
            for name in PEERS
        ),
        f"**{speedup(row):.2f}**",
        f"{ours['spread']:.0%}",
        f"{ours['memory']:.0f} / {eager['memory']:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def summary(rows: dict[Case, Row]) -> str:
    models = [row for case, row in rows.items() if WORKLOADS[case[0]].kind != "numerical"] or [
        *rows.values()
    ]
    best, eager = ([speedup(row, peer) for row in models] for peer in (None, "eager"))
    return (
        f"Over the fastest peer: geometric mean {statistics.geometric_mean(best):.2f}, "
        f"worst {min(best):.2f}. Over eager: {statistics.geometric_mean(eager):.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-device", default="cpu", help="where PyTorch's peers run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of each burst")
    parser.add_argument("--patience", type=float, default=600, help="seconds for three steps")
    parser.add_argument("--together", type=int, default=1, help="rows that start side by side")
    parser.add_argument("--output", type=Path, default=Path("build/steps.json"))
    options = parser.parse_args()

    titles = [
        "Step, ms",
        *(peer.title for peer in PEERS.values()),
        "Over the best",
        "Spread",
        "Peak, MiB",
    ]
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows = {}
    with tempfile.TemporaryDirectory() as caches:
        every = list(cases(options.only, options.sizes, options.dtypes))
        groups = (every[i:][: options.together] for i in range(0, len(every), options.together))
        for case, row in (each for group in groups for each in measured(group, caches, options)):
            rows[case] = row
            print(
                line(case, row) if "xlite" in row else f"| {label(case)} **(failed)** |", flush=True
            )
            options.output.write_text(
                json.dumps({label(c): row for c, row in rows.items()}, indent=1)
            )
    ran = {case: row for case, row in rows.items() if "xlite" in row}
    print(summary(ran))
    sys.exit(len(ran) < len(rows) or not all(is_right(case, row) for case, row in rows.items()))


if __name__ == "__main__":
    main()
