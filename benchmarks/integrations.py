"""Times xlite through the tools that users call, each beside the plain way of doing the same.

python benchmarks/integrations.py [compile] [checkpoints] [jax] [explain] [transformers]
torchrun --nproc-per-node=2 benchmarks/integrations.py ddp
"""

import copy
import functools
import io
import sys

import jax.numpy as jnp
import models
import timing
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModel

import torch_xlite  # noqa: F401


def compare(title, calls, seconds=0.2):
    """Print the time of each call, and its ratio to the first."""
    show(title, timing.compare(calls, seconds))


def show(title, times):
    first = next(iter(times.values()))
    for name, seconds in times.items():
        print(f"{title:28}{name:18}{seconds * 1e3:10.3f} ms{seconds / first:7.2f}x")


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
        compare(title, {name: lambda f=f, x=x: f(x).cpu() for name, f in forms.items()})


def checkpoints():
    def save(weights):
        torch.save(weights, file := io.BytesIO())
        return file

    states = {d: [torch.randn(1024, 1024).to(d) for _ in range(16)] for d in ("cpu", "xlite")}
    saved = save(states["cpu"]).getvalue()
    compare("torch.save, 64 MiB", {d: lambda d=d: save(states[d]) for d in states})
    compare("torch.load, 64 MiB", {d: lambda d=d: torch.load(io.BytesIO(saved), d) for d in states})


def with_jax():
    x = torch.randn(8).to("xlite")
    large = torch.randn(2**24).to("xlite")
    calls = {
        "torch.tanh": lambda: torch.tanh(x).cpu(),
        "call_jax": lambda: torch.xlite.call_jax(jnp.tanh, x).cpu(),
    }
    compare("one op and a read", calls)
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

    compare("MLP training step", {"plain": step, "in explain()": explained})


@torch.no_grad()
def pretrained():
    tokens, images = torch.randint(1000, 20000, (8, 64)), torch.randn(4, 3, 224, 224)
    start = {"decoder_input_ids": tokens[:1, :16]}
    cases = {
        "sentence-transformers/all-MiniLM-L6-v2": {"input_ids": tokens},
        "distilbert/distilgpt2": {"input_ids": tokens},
        "google-t5/t5-small": {"input_ids": tokens[:1], **start},
        "google/vit-base-patch16-224": {"pixel_values": images},
        "microsoft/resnet-50": {"pixel_values": images},
        "openai/whisper-tiny": {"input_features": torch.randn(1, 80, 3000), **start},
    }

    def forward(model, inputs):
        return model(**{name: x.to(model.device) for name, x in inputs.items()})[0].cpu()

    for name, inputs in cases.items():
        on_cpu = AutoModel.from_pretrained(name)
        forms = {"cpu": on_cpu, "xlite": copy.deepcopy(on_cpu).to("xlite")}
        calls = {d: functools.partial(forward, model, inputs) for d, model in forms.items()}
        compare(name.partition("/")[2], calls)


def ddp():
    dist.init_process_group()
    for width in (256, 2048):
        steps = {
            device: training_step(DistributedDataParallel(models.mlp(width).to(device)), device)
            for device in ("cpu", "xlite")
        }
        # Bursts of two steps, since every rank must take as many.
        times = timing.compare(steps, 0, rounds=12)
        if dist.get_rank() == 0:
            show(f"DDP step, MLP of width {width}", times)
    dist.destroy_process_group()


PARTS = {"compile": compiling, "checkpoints": checkpoints, "jax": with_jax, "explain": explaining}
PARTS["transformers"] = pretrained

if __name__ == "__main__":
    with torch.xlite.strict():  # So that the calls are steady from the second on.
        for part in sys.argv[1:] or PARTS:
            (PARTS | {"ddp": ddp})[part]()
