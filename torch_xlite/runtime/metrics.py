"""Counts of what the backend did."""

import copy
import dataclasses
from collections import Counter


@dataclasses.dataclass
class Metrics:
    """What has happened on all xlite devices since the start, or since `reset_metrics()`."""

    compiles: int = 0
    """Programs that XLA compiled."""
    disk_cache_hits: int = 0
    """Programs loaded from the cache on disk."""
    executions: int = 0
    """XLA programs run."""
    interpreted: int = 0
    """Stretches of ops that ran in the first tier, op by op."""
    fallbacks: Counter[str] = dataclasses.field(default_factory=Counter)
    """Calls that used a CPU kernel, by op name."""
    library_calls: Counter[str] = dataclasses.field(default_factory=Counter)
    """Calls that programs gave to a library's kernel and not to XLA's, by op name."""


counts = Metrics()


def metrics() -> Metrics:
    """Return a snapshot of the counts. Pending ops stay pending."""
    return copy.deepcopy(counts)
