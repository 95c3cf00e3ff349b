"""The host's cost for a tiny op, flush included, beside eager CPU. Exits with 1 over the target."""

import functools
import itertools
import sys
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from timing import compare

from torch_xlite.compiler import costs

MOST_MICROSECONDS, MOST_TIMES_EAGER = 2.0, 2.5


def chain(x: torch.Tensor) -> float:
    y = x
    for _ in range(250):
        y = y * x + x
    return y[0].item()


def chain_in_place(x: torch.Tensor) -> float:
    y = x.clone()
    for _ in range(250):
        y.mul_(x).add_(x)
    return y[0].item()


def unread(count: int) -> Callable[[torch.Tensor], float]:
    """A long run, whose time should grow in proportion."""
    return lambda x: functools.reduce(torch.add, itertools.repeat(x, count), x)[0].item()


def read(x: torch.Tensor) -> float:
    return (x + x).sum().item()


def policy(x: torch.Tensor) -> float:
    """A step of an agent, with the three reads that `Categorical` and `item()` make."""
    first, second = weights(x.device)
    logits = F.linear(F.linear(x, first).tanh(), second)
    return torch.distributions.Categorical(logits=logits).sample().item()


@functools.cache
def weights(device: torch.device) -> tuple[torch.Tensor, ...]:
    return torch.randn(64, 4, device=device), torch.randn(2, 64, device=device)


def microseconds(work, count: int) -> tuple[float, float]:
    inputs = {device: torch.full((4,), 0.5, device=device) for device in ("cpu", "xlite")}
    times = compare({device: lambda x=x: work(x) for device, x in inputs.items()}, 0.2, rounds=5)
    return times["cpu"] * 1e6 / count, times["xlite"] * 1e6 / count


if __name__ == "__main__":
    with torch.xlite.strict():
        rows = {
            "each of 500 chained ops": microseconds(chain, 500),
            "each of 500 ops in place": microseconds(chain_in_place, 500),
            "each of 100,000 ops": microseconds(unread(100_000), 100_000),
            "each of 1,000,000 ops": microseconds(unread(1_000_000), 1_000_000),
            "two ops and item()": microseconds(read, 1),
        }
    with mock.patch.object(costs, "SAVED_BY_TENSOR", 0):  # Or the chain would be compiled.
        rows["first tier: each of 500"] = microseconds(chain, 500)
    rows["first tier: two, item()"] = microseconds(read, 1)
    rows["first tier: a policy step"] = microseconds(policy, 1)
    print(f"{'':26}{'CPU µs':>8}{'xlite µs':>10}{'ratio':>7}")
    for name, (cpu, xlite) in rows.items():
        print(f"{name:26}{cpu:8.2f}{xlite:10.2f}{xlite / cpu:7.2f}")
    cpu, xlite = rows["each of 500 chained ops"]
    sys.exit(xlite > MOST_MICROSECONDS or xlite > MOST_TIMES_EAGER * cpu)
