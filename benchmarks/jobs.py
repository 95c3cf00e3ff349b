"""Whole jobs beside the CPU, each in a new process with an empty cache. This is `make bench-jobs`.

Imports and reading checkpoints are left out of the times. It exits with 1 if a job's results
disagree, or if it takes over 1.5 times the CPU's time plus 1.5 s.
"""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys
import time
from typing import Any

import torch
from timing import peak_mib
from whole_jobs import JOBS


def run_here(name: str, device: str) -> None:
    if device == "xlite":
        importlib.import_module("torch_xlite")
    importlib.import_module("torch._dynamo")  # Any optimizer would, inside the timed part.
    torch.manual_seed(0)
    run = JOBS[name].prepare()
    before, start = peak_mib(), time.perf_counter()
    figures = {"result": run(device), "seconds": time.perf_counter() - start}
    figures["memory"] = peak_mib() - before
    if device == "xlite":
        metrics = torch.xlite.metrics()
        figures |= {"compiles": metrics.compiles, "fallbacks": metrics.fallbacks.total()}
    print(json.dumps(figures))


def run_apart(name: str, device: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--only", name, "--here", device]
    environment = os.environ | {"XLITE_CACHE_DIR": ""}
    output = subprocess.check_output(command, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def report(name: str, rounds: int) -> bool:
    """Print the job's row, from each device's best round. Gives whether it meets the target."""
    runs = [[run_apart(name, device) for device in ("cpu", "xlite")] for _ in range(rounds)]
    cpu, xlite = (min(each, key=lambda run: run["seconds"]) for each in zip(*runs))
    tolerance = JOBS[name].tolerance
    agrees = tolerance is None or math.isclose(cpu["result"], xlite["result"], rel_tol=tolerance)
    in_time = xlite["seconds"] <= 1.5 * cpu["seconds"] + 1.5
    notes = " **(results differ)**" * (not agrees) + " **(too slow)**" * (not in_time)
    notes += f" **({xlite['fallbacks']} fallbacks)**" * bool(xlite["fallbacks"])
    print(
        f"| {JOBS[name].prepare.__doc__.rstrip('.')}{notes} | {cpu['seconds']:.2f} "
        f"| {xlite['seconds']:.2f} | {xlite['seconds'] / cpu['seconds']:.2f} | {xlite['compiles']} "
        f"| {cpu['memory']:.0f} / {xlite['memory']:.0f} |",
        flush=True,
    )
    return agrees and in_time and not xlite["fallbacks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--here", metavar="DEVICE", help="run one job in this process")
    options = parser.parse_args()
    if options.here:
        run_here(options.only[0], options.here)
        return
    print(
        "| Job | CPU, s | xlite, s | Ratio | Compiles | Peak's growth, MiB |\n" + "|---" * 6 + "|"
    )
    met = [report(name, options.rounds) for name in options.only]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
