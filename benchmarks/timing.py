"""Timing on a noisy machine: take turns, and compare only within one run."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def peak_mib() -> float:
    """Of this process alone. `getrusage` would start from its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def burst(step: Callable[[], Any], seconds: float) -> list[float]:
    """The time of each of as many steps as fit, and of two at least."""
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def compare(
    steps: Mapping[str, Callable[[], Any]], seconds: float, rounds: int = 3
) -> dict[str, float]:
    """For each contender, once warmed up, the median time of a step in its best round."""
    for step in steps.values():
        step()
    medians = [
        {name: statistics.median(burst(step, seconds)) for name, step in steps.items()}
        for _ in range(rounds)
    ]
    return {name: min(each[name] for each in medians) for name in steps}
