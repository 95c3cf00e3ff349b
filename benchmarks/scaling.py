"""Costs that should not grow: compiles with repetition or lengths, and small writes with size.

Usage: python benchmarks/scaling.py [writes] [compiles] [lengths] [minute]

Each compile is timed in a new process with no cache. It exits with 1 over a target.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable

import torch
from timing import compare, peak_mib
from torch import nn

import torch_xlite  # noqa: F401

MOST_GROWTH, MOST_MIB, LEAST_SHARE = 1.5, 300, 0.85


def layers(count: int) -> Callable[[], object]:
    """A training step of a transformer of width 64."""
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, count).to("xlite"), torch.randn(8, 32, 64).to("xlite")
    return lambda: model(x).square().mean().backward()


def steps(count: int) -> Callable[[], object]:
    """Sweeps of a stencil on a 20x20 grid."""
    grid = torch.rand(20, 20).to("xlite")

    def sweep() -> None:
        for _ in range(count):
            around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            grid[1:-1, 1:-1] = around / 4

    return sweep


def parameters(count: int) -> Callable[[], object]:
    """A step of Adam."""
    weights = [nn.Parameter(torch.randn(16).to("xlite")) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn(16).to("xlite")
    return torch.optim.Adam(weights).step


def first_run(make: Callable[[int], Callable[[], object]], count: int) -> tuple[float, float]:
    """Its seconds, and the MiB that it adds to the process's peak."""
    with torch.xlite.strict():
        torch.ones(2, device="xlite").sum().item()
        run = make(count)
        before, start = peak_mib(), time.perf_counter()
        run()
        torch.xlite.synchronize()
    return time.perf_counter() - start, peak_mib() - before


def compiles() -> bool:
    os.environ["XLITE_CACHE_DIR"], met = "", True
    for make, *counts in [(layers, 4, 48), (steps, 20, 1000), (parameters, 20, 1000)]:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (few, _), (many, memory) = (pool.apply(first_run, (make, count)) for count in counts)
        print(
            f"{counts[1]} {make.__name__} against {counts[0]}: {many:.2f} s against {few:.2f}, "
            f"{many / few:.2f} times, in {memory:.0f} MiB",
            flush=True,
        )
        met &= many <= MOST_GROWTH * few and memory <= MOST_MIB
    return met


def tokens(count: int) -> None:
    """A small Llama generates that many."""
    model = llama()
    model.generate(
        torch.ones(1, 8, dtype=torch.long).to("xlite"), min_new_tokens=count, max_new_tokens=count
    )


def batches(count: int) -> None:
    """It trains on that many, each of another length."""
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in 20 + torch.randperm(count):
        batch = torch.randint(256, (4, length)).to("xlite")
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes, **heads)).to("xlite")


def count_compiles(run: Callable[[int], None], counts: list[int]) -> list[tuple[int, float]]:
    """The compiles and the seconds so far, after a run of each count."""
    os.environ["XLITE_BACKEND"], found, start = "portable", [], time.perf_counter()
    with torch.xlite.strict():
        for count in counts:
            run(count)
            found.append((torch.xlite.metrics().compiles, time.perf_counter() - start))
    return found


def lengths() -> bool:
    """Four times the length may take twice the compiles, where one for each would take four."""
    os.environ["XLITE_CACHE_DIR"], met = "", True
    for run, *counts in [(tokens, 64, 256), (batches, 25, 100)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            (few, _), (many, seconds) = pool.apply(count_compiles, (run, counts))
        print(
            f"{counts[1]} {run.__name__} on the portable backend: {many} compiles in "
            f"{seconds:.0f} s, of which {few} for the first {counts[0]}",
            flush=True,
        )
        met &= many <= 2 * few
    return met


def train_for(seconds: float, spare_core: bool) -> tuple[float, float]:
    """Under default settings: when the last compile ended, and the speed over that afterwards."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) - spare_core))
    sizes = {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 512, "n_positions": 128}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    model.to("xlite")
    ends, compiles = [0.0], [0]
    while ends[-1] < seconds:
        batch = torch.randint(512, (4, 128)).to("xlite")
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        loss.item()
        ends.append(time.perf_counter() - start)
        compiles.append(torch.xlite.metrics().compiles)
    settled = compiles.index(compiles[-1])
    steady = (ends[-1] - ends[settled]) / (len(ends) - 1 - settled)
    return ends[settled], steady * (len(ends) - 1) / ends[-1]


def minute() -> bool:
    os.environ["XLITE_CACHE_DIR"], met = "", True
    for spare_core in (False, True):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            settled, share = pool.apply(train_for, (60, spare_core))
        name = "A minute of training" + ", with a spare core" * spare_core
        print(f"{name}: compiled after {settled:.0f} s, {share:.0%} of steady speed", flush=True)
        met &= share >= LEAST_SHARE
    return met


def write(table: torch.Tensor, row: torch.Tensor, index: torch.Tensor) -> float:
    table[3] = row[0]
    table.index_add_(0, index, row)
    return table[3, 0].item()


def writes() -> bool:
    met = True
    for name, tier in {"by default": contextlib.nullcontext, "strict": torch.xlite.strict}.items():
        for dtype in (torch.float32, torch.bfloat16):
            with tier():
                row, index = torch.ones(1, 256, dtype=dtype, device="xlite"), torch.tensor([5])
                tables = {n: row.new_zeros(n // row.nbytes, 256) for n in (1 << 20, 1 << 30)}
                step = functools.partial(write, row=row, index=index.to("xlite"))
                small, large = compare(
                    {n: lambda t=t, s=step: s(t) for n, t in tables.items()}, 0.2
                ).values()
            times = f"{large * 1e6:.0f} µs in 1 GiB, {small * 1e6:.0f} in 1 MiB"
            print(f"Two rows of {dtype}, {name}: {times}")
            met &= large <= MOST_GROWTH * small
    return met


if __name__ == "__main__":
    parts = {part.__name__: part for part in (writes, compiles, lengths, minute)}
    met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
