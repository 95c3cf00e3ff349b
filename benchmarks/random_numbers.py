"""Random numbers on xlite beside eager CPU. Exits with 1 if a target is missed.

python benchmarks/random_numbers.py           # speed
python benchmarks/random_numbers.py --memory  # randperm's peak memory, up to n = 10**8
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time

import torch
import torch.nn.functional as F

import torch_xlite  # noqa: F401

SIZES = (1_000_000, 2**20 + 1, 3_000_017)
# The speed-up to reach, and the work to do on a float32 vector.
WORKLOADS = {
    "rand": (2.0, torch.rand_like),
    "randn": (1.5, torch.randn_like),
    "dropout": (2.0, lambda x: F.dropout(x, 0.1)),
    "data[randperm(n)]": (2.0, lambda x: x[torch.randperm(len(x), device=x.device)]),
}
MOST_BYTES_PER_ELEMENT = 16


def seconds(work, x):
    """The median time of a call in a short run of them, waiting for each result."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        result = work(x)
        if not result.is_cpu:
            torch.xlite.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def speed(rounds=5):
    print(f"{'':20}{'n':>10}{'CPU ms':>9}{'xlite ms':>10}{'ratio':>7}{'target':>8}")
    for name, (target, work) in WORKLOADS.items():
        for n in SIZES:
            inputs = torch.ones(n), torch.ones(n).to("xlite")
            with torch.xlite.strict():
                times = [[seconds(work, x) for x in inputs] for _ in range(rounds)]
            cpu, xlite = map(min, zip(*times))
            print(f"{name:20}{n:10}{cpu * 1e3:9.2f}{xlite * 1e3:10.2f}{cpu / xlite:7.1f}{target:8}")
            yield cpu / xlite >= target


def peak_growth(n):
    """The bytes by which a permutation raises this process's peak memory, once XLA is warm."""
    torch.randperm(10_000, device="xlite").cpu()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    order = torch.randperm(n, device="xlite")
    torch.xlite.synchronize()
    del order
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def memory():
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for n in (10**7, 3 * 10**7, 10**8):
            each = fresh.submit(peak_growth, n).result() / n
            print(f"randperm({n}): {each:.1f} bytes an element, target {MOST_BYTES_PER_ELEMENT}")
            yield each <= MOST_BYTES_PER_ELEMENT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", action="store_true")
    met = list(memory() if parser.parse_args().memory else speed())
    sys.exit(not all(met))
