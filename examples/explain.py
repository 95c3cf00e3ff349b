"""Finds out why a loop compiles again: its batches differ in length."""

import torch
from torch import nn

import torch_xlite  # noqa: F401

model = nn.Linear(16, 4).to("xlite")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with torch.xlite.strict(), torch.xlite.explain() as report:
    for length in (8, 8, 5):
        batch = torch.randn(length, 16).to("xlite")
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(report)
print()
print(report.graph(0))
