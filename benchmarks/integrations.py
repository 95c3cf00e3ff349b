"""Times xlite through the tools that users call, each beside the plain way of doing the same.

python benchmarks/integrations.py [compile] [checkpoints] [jax] [explain]
torchrun --nproc-per-node=2 benchmarks/integrations.py ddp
"""

import io
import statistics
import sys
import time

import jax.numpy as jnp
import models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import torch_xlite  # noqa: F401


def compare(title, calls, rounds=15):
    """Print the median time of each call, and its ratio to the first. They take turns."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # Its predecessor has left the caches cold.
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values[2:]) for name, values in times.items()}
    first = next(iter(medians.values()))
    if not dist.is_initialized() or dist.get_rank() == 0:
        for name, median in medians.items():
            print(f"{title:28}{name:18}{median * 1e3:10.3f} ms{median / first:7.2f}x")


def small_gpt():
    return models.Transformer(4, 128, 512, 512, causal=True, dropout=0.0).to("xlite")


@torch.no_grad()
def compiling():
    cases = {
        "MLP, 8 rows": (models.mlp(256).to("xlite"), torch.randn(8, 784)),
        "GPT, 16 tokens": (small_gpt(), torch.randint(512, (1, 16))),
    }
    for title, (model, x) in cases.items():
        forms = {"plain": model} | {
            b: torch.compile(model, backend=b) for b in ("inductor", "xlite")
        }
        x = x.to("xlite")
        compare(title, {name: lambda f=f, x=x: f(x).cpu() for name, f in forms.items()}, 200)


def checkpoints():
    def save(weights):
        torch.save(weights, file := io.BytesIO())
        return file

    states = {d: [torch.randn(1024, 1024).to(d) for _ in range(16)] for d in ("cpu", "xlite")}
    saved = save(states["cpu"]).getvalue()
    compare("torch.save, 64 MiB", {d: lambda d=d: save(states[d]) for d in states}, 7)
    compare(
        "torch.load, 64 MiB", {d: lambda d=d: torch.load(io.BytesIO(saved), d) for d in states}, 7
    )


def with_jax():
    x = torch.randn(8).to("xlite")
    large = torch.randn(2**24).to("xlite")
    calls = {
        "torch.tanh": lambda: torch.tanh(x).cpu(),
        "call_jax": lambda: torch.xlite.call_jax(jnp.tanh, x).cpu(),
    }
    compare("one op and a read", calls, 200)
    calls = {
        "clone": lambda: (large.clone(), torch.xlite.synchronize()),
        "to_jax, from_jax": lambda: torch.xlite.from_jax(torch.xlite.to_jax(large)),
    }
    compare("64 MiB", calls)


def training_step(model, device):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    inputs, labels = torch.randn(128, 784), torch.randint(10, [128])

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def explaining():
    step = training_step(models.mlp(256).to("xlite"), "xlite")

    def explained():
        with torch.xlite.explain():
            step()

    compare("MLP training step", {"plain": step, "in explain()": explained}, 100)


def ddp():
    dist.init_process_group()
    for width in (256, 2048):
        steps = {
            device: training_step(DistributedDataParallel(models.mlp(width).to(device)), device)
            for device in ("cpu", "xlite")
        }
        compare(f"DDP step, MLP of width {width}", steps)
    dist.destroy_process_group()


PARTS = {"compile": compiling, "checkpoints": checkpoints, "jax": with_jax, "explain": explaining}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        (PARTS | {"ddp": ddp})[part]()
