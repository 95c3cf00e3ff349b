"""Peak memory of training a GPT: plainly, with accumulation, and with activation checkpointing.

Each figure is from a process of its own, and is the peak resident size less that of the imports.
xlite runs twice: "cold" compiles its programs, and "warm" loads them from disk.
"""

import functools
import os
import subprocess
import sys
import tempfile

import models
import torch
import torch.nn.functional as F
from timing import peak_mib
from torch.utils.checkpoint import checkpoint

import torch_xlite  # noqa: F401

WAYS = ("plain", "accumulation", "checkpointing")


def train(device: str, way: str) -> None:
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports Dynamo.
    imports = peak_mib()
    model = models.Transformer(8, 256, 2048, 2048, causal=True, dropout=0.1).to(device)
    for block in model.blocks if way == "checkpointing" else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        for tokens in torch.randint(2048, (32, 256)).chunk(4 if way == "accumulation" else 1):
            tokens = tokens.to(device)
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
        optimizer.step()
        loss.item()
    print(round(peak_mib() - imports))


def main() -> None:
    print("| Peak, MiB | Eager | xlite, cold | xlite, warm |\n|---|---|---|---|")
    for way in WAYS:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"XLITE_CACHE_DIR": cache, "XLITE_STRICT": "1"}
            peaks = [
                int(
                    subprocess.check_output(
                        [sys.executable, __file__, device, way], env=environment
                    )
                )
                for device in ("cpu", "xlite", "xlite")
            ]
        print(f"| {way} | {' | '.join(map(str, peaks))} |")


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
