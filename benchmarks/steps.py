"""Whole steps on xlite, eager PyTorch and Inductor, each in its own process. This is `make bench`.

It writes a table, the figures as JSON and a chart to the output folder, and exits with 1 if the
backends' results disagree.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from timing import interleaved
from workloads import WORKLOADS

Case = tuple[str, str, str]
"""A workload, its size, and the dtype of its autocast."""
Row = dict[str, dict[str, Any]]
"""The figures of each backend."""

BFLOAT16_TOLERANCE = 5e-2


class Worker(contextlib.AbstractContextManager):
    def __init__(self, backend: str, case: Case, caches: str, options: argparse.Namespace) -> None:
        python = options.torch_xla if backend == "torch_xla" else sys.executable
        environment = os.environ | {
            "XLITE_CACHE_DIR": f"{caches}/xlite-{'-'.join(case)}",
            # Shared, so that Inductor builds its headers once and not for each workload.
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
            "XLITE_STRICT": "1",  # So that the first step is already the steady one's program.
            "PJRT_DEVICE": "CPU",
            "TPU_SKIP_MDS_QUERY": "1",  # Or PyTorch/XLA may query a cloud metadata address.
        }
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py"), backend, *case, options.peer_device],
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


def cases(names: list[str], sizes: list[str]) -> Iterator[Case]:
    for name in names:
        yield from ((name, size, "float32") for size in sizes)
        if WORKLOADS[name].transformer:
            yield name, sizes[-1], "bfloat16"


def measure(case: Case, caches: str, options: argparse.Namespace) -> Row:
    """The figures of each backend that can run the case."""
    backends = [*options.backends, *["torch_xla"] * bool(options.torch_xla)]
    with contextlib.ExitStack() as stack:
        started = {b: stack.enter_context(Worker(b, case, caches, options)) for b in backends}
        workers = {backend: worker for backend, worker in started.items() if worker.figures}
        bursts = {b: lambda w=worker: w.burst(options.seconds) for b, worker in workers.items()}
        steps = interleaved(bursts, options.rounds)
    row = {
        backend: worker.figures | {"step": steps[backend]} for backend, worker in workers.items()
    }
    with Worker("xlite", case, caches, options) as again:
        row["xlite"]["warm"] = again.figures["first"]
        row["xlite"]["warm compiles"] = again.figures["compiles"]
    return row


def agrees(case: Case, row: Row) -> bool:
    tolerance = BFLOAT16_TOLERANCE if case[2] == "bfloat16" else WORKLOADS[case[0]].tolerance
    return math.isclose(row["xlite"]["result"], row["eager"]["result"], rel_tol=tolerance)


def speedup(row: Row, peers: tuple[str, ...] = ("eager", "inductor")) -> float:
    return min(row[peer]["step"] for peer in peers if peer in row) / row["xlite"]["step"]


def label(case: Case) -> str:
    return f"{case[0]}, {case[1]}" + ", bf16" * (case[2] == "bfloat16")


def table(rows: dict[Case, Row]) -> str:
    def cells(row: Row, figure: str, backends: str, scale: float = 1, digits: int = 1) -> str:
        found = (row.get(backend, {}).get(figure) for backend in backends.split())
        return " / ".join("-" if x is None else f"{x * scale:.{digits}f}" for x in found)

    everyone = "eager inductor xlite"
    lines = [
        "| Workload | Step, ms | Speed-up | First result, s | Warm, s | Compiles cold, warm "
        "| Peak, MiB |",
        "|---|---|---|---|---|---|---|",
    ]
    for case, row in rows.items():
        columns = [
            label(case) + ("" if agrees(case, row) else " **(results differ)**"),
            cells(row, "step", everyone, 1e3, 2),
            f"**{speedup(row):.2f}**",
            cells(row, "first", everyone),
            cells(row, "warm", "xlite"),
            f"{row['xlite']['compiles']}, {row['xlite']['warm compiles']}",
            cells(row, "memory", everyone, digits=0),
        ]
        lines.append(f"| {' | '.join(columns)} |")
    ratios = [speedup(row) for row in rows.values()]
    lines.append(
        "\nCells give eager / Inductor / xlite, or xlite alone.\n"
        f"Against the faster peer: geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"worst {min(ratios):.2f}."
    )
    for peer in ("eager", "inductor", "torch_xla"):
        if against := [speedup(row, (peer,)) for row in rows.values() if peer in row]:
            lines.append(
                f"Against {peer}: {statistics.geometric_mean(against):.2f} over {len(against)}, "
                f"worst {min(against):.2f}."
            )
    return "\n".join(lines)


def chart(rows: dict[Case, Row], path: Path) -> None:
    ranked = sorted((speedup(row), label(case)) for case, row in rows.items())
    figure = Figure(figsize=(7, 1 + len(rows) / 4), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio, _ in ranked]
    bars = axes.barh([name for _, name in ranked], [ratio for ratio, _ in ranked], color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("xlite's speed over the faster of eager and Inductor")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument(
        "--no-inductor",
        dest="backends",
        action="store_const",
        const=["eager", "xlite"],
        default=["eager", "inductor", "xlite"],
    )
    parser.add_argument("--torch-xla", metavar="PYTHON", help="an interpreter that has PyTorch/XLA")
    parser.add_argument("--peer-device", default="cpu", help="where eager and Inductor run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of each burst")
    parser.add_argument("--patience", type=float, default=120, help="seconds for a first result")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    rows = {}
    with tempfile.TemporaryDirectory() as caches:
        for case in cases(options.only, options.sizes):
            rows[case] = measure(case, caches, options)
            print(f"{label(case):32}{speedup(rows[case]):5.2f}x", file=sys.stderr)
            figures = {label(case): row for case, row in rows.items()}
            (options.output / "steps.json").write_text(json.dumps(figures, indent=1))
            (options.output / "steps.md").write_text(table(rows) + "\n")
    chart(rows, options.output / "steps.png")
    print(table(rows))
    sys.exit(not all(agrees(case, row) for case, row in rows.items()))


if __name__ == "__main__":
    main()
