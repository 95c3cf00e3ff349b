"""Data-parallel training. Run it with `torchrun --nproc-per-node=2 examples/data_parallel.py`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_xlite  # noqa: F401

dist.init_process_group()
rank = dist.get_rank()
torch.xlite.set_device(rank % torch.xlite.device_count())

torch.manual_seed(rank)  # Each rank sees its own data. DDP gives all of them rank 0's weights.
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to("xlite")
model = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(41):
    x = torch.randn(64, 8).to("xlite")
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    loss = loss.detach() / dist.get_world_size()
    dist.all_reduce(loss)
    if rank == 0 and step % 10 == 0:
        print(f"step {step:2}  loss {loss.item():.4f}")

dist.destroy_process_group()
