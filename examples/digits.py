"""Trains a classifier on scikit-learn's handwritten digits. Only the device string is xlite's."""

import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torch_xlite  # noqa: F401

DEVICE, EPOCHS, BATCH = "xlite", 30, 64


def main() -> None:
    digits = load_digits()
    parts = train_test_split(
        (digits.data / 16).astype("float32"), digits.target, test_size=0.25, random_state=0
    )
    images, test_images, labels, test_labels = (torch.tensor(x, device=DEVICE) for x in parts)

    torch.manual_seed(0)
    hidden = [nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 128), nn.GELU()]
    model = nn.Sequential(*hidden, nn.Linear(128, 10)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * steps)
    generator = torch.Generator(DEVICE).manual_seed(0)

    start = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        model.train()
        order = torch.randperm(len(images), device=DEVICE, generator=generator)
        for i in range(0, steps * BATCH, BATCH):
            batch = order[i : i + BATCH]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(
                model(images[batch]), labels[batch], label_smoothing=0.1
            )
            loss.backward()
            optimizer.step()
            schedule.step()

        if epoch == 1 or epoch % 5 == 0:
            with torch.no_grad():
                accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
            print(
                f"epoch {epoch:2}  loss {loss.item():.4f}  held-out accuracy {accuracy.item():.1%}"
                f"  {time.perf_counter() - start:4.1f} s"
            )

    metrics, seconds = torch.xlite.metrics(), time.perf_counter() - start
    print(
        f"{accuracy.item():.1%} after {EPOCHS * steps} steps in {seconds:.1f} s: "
        f"{metrics.compiles} compiles, {metrics.disk_cache_hits} programs from the disk cache, "
        f"{metrics.executions} XLA executions"
    )


if __name__ == "__main__":
    with torch.xlite.strict():  # Optional: it proves that no op falls back to the CPU.
        main()
