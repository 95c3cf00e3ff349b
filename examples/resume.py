"""Train with dropout and shuffling, save midway, and resume bit for bit.

python examples/resume.py run.pt  # Trains for six epochs, and saves after the third.
python examples/resume.py run.pt  # Resumes there, and ends with the same weights.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from torch import nn

import torch_xlite  # noqa: F401

EPOCHS, SAVE_AFTER, SAMPLES, BATCH = 6, 3, 512, 64


def main(path):
    torch.manual_seed(0)  # Seeds the CPU and every xlite device.
    inputs = torch.randn(SAMPLES, 8, device="xlite")
    targets = torch.normal(inputs[:, :1] * inputs[:, 1:2], 0.1)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.to("xlite").parameters(), lr=0.1)
    shuffler = torch.Generator("xlite").manual_seed(1)

    done = 0
    if path.exists():
        saved = torch.load(path)
        done = saved["epoch"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        shuffler.set_state(saved["shuffler"])
        torch.xlite.set_rng_state(saved["default"])  # Dropout draws from the default generator.
        print(f"Resuming after epoch {done}")

    for epoch in range(done + 1, EPOCHS + 1):
        for batch in torch.randperm(SAMPLES, device="xlite", generator=shuffler).split(BATCH):
            optimizer.zero_grad()
            loss = (model(inputs[batch]) - targets[batch]).square().mean()
            loss.backward()
            optimizer.step()
        print(f"Epoch {epoch}: loss {loss.item():.6f}")
        if epoch == SAVE_AFTER:
            saved = {
                "epoch": epoch,
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "shuffler": shuffler.get_state(),
                "default": torch.xlite.get_rng_state(),
            }
            torch.save(saved, path)

    weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
    print(f"Digest of the weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    with torch.xlite.strict():
        main(parser.parse_args().checkpoint)
