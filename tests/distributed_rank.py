"""One of the two processes of test_distributed.py. Usage: distributed_rank.py RANK FOLDER."""

import contextlib
import datetime
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import filled, sample
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_xlite  # noqa: F401

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
PEER = 1 - RANK


def collectives(group=None):
    """Each collective does to xlite tensors what it does to CPU tensors in the same group."""
    calls = [
        lambda x, out: dist.all_reduce(x, group=group),
        lambda x, out: dist.all_reduce(x[1:], dist.ReduceOp.MAX, group),
        lambda x, out: dist.all_reduce(x, group=group, async_op=True).wait(),
        lambda x, out: out[0].copy_(dist.all_reduce(x, async_op=True).get_future().wait()[0]),
        lambda x, out: dist.broadcast(x, 1, group),
        lambda x, out: (dist.reduce(x, 0, group=group), RANK and x.zero_()),
        lambda x, out: dist.all_gather(list(out), x, group),
        lambda x, out: dist.all_gather_into_tensor(out.view(-1), x, group),
        lambda x, out: dist.gather(x, None if RANK else list(out), 0, group),
        lambda x, out: dist.scatter(x, None if RANK else list(out), 0, group),
        lambda x, out: dist.reduce_scatter(x, list(out), group=group),
        lambda x, out: dist.reduce_scatter_tensor(x, out.view(-1), group=group),
        lambda x, out: dist.all_to_all_single(out[1], x, group=group),
        lambda x, out: dist.send(x, 1, group) if RANK == 0 else dist.recv(x, group=group),
        lambda x, out: [w.wait() for w in (dist.irecv(out[0], PEER), dist.isend(x, PEER))],
        lambda x, out: dist.barrier(group),
    ]
    for index, call in enumerate(calls):
        results = []
        for device in ("xlite", "cpu"):
            x, out = sample(4, seed=RANK).to(device) * 2, sample(2, 4, seed=2 + RANK).to(device)
            call(x, out)
            results.append([x.cpu(), out.cpu()])
        assert_close(*results, rtol=0, atol=0, msg=f"call {index}")


def a_group_named_gloo():
    collectives(dist.new_group(backend="gloo"))


def strided_tensors_objects_and_polling():
    table = torch.ones(2, 3, dtype=torch.bfloat16).to("xlite")
    work = dist.all_reduce(table[:, 1], async_op=True)
    while not work.is_completed():
        pass
    assert table.tolist() == [[1, 2, 1]] * 2
    gathered = [None, None]
    dist.all_gather_object(gathered, torch.tensor(RANK).to("xlite"))
    assert [(x.item(), x.is_xlite) for x in gathered] == [(0, True), (1, True)]


def network(device):
    return filled(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))).to(device)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, device, rows=slice(None), optimizer=None):
    optimizer = optimizer or optimizer_of(model)
    for step in range(6):
        if step == 4 and device == "xlite":
            torch.xlite.reset_metrics()
        optimizer.zero_grad()
        model(sample(8, 4, seed=step)[rows].to(device)).square().mean().backward()
        optimizer.step()
    assert device == "cpu" or torch.xlite.metrics().compiles == 0, "a late step compiled"
    return model


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [parameter.detach().cpu() for parameter in whole]


def assert_trained_as_one_process(model):
    assert_close(weights(model), weights(train(network("cpu"), "cpu")))


def ddp():
    for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}):
        model = network("xlite")
        if RANK:
            nn.init.zeros_(model[0].weight)  # DDP must bring rank 0's.
        model = DistributedDataParallel(model, **options)
        assert_trained_as_one_process(train(model, "xlite", slice(RANK, None, 2)))


def sync_batch_norm():
    """Ranks with unequal shares of a batch act as one BatchNorm that sees all of it."""

    def run(norm, device, rows):
        norm, x = filled(norm).to(device), (sample(5, 3, 2)[rows] + 1).to(device).requires_grad_()
        result = norm(x)
        result.backward(sample(5, 3, 2, seed=1)[rows].to(device))
        grads = torch.stack([norm.weight.grad, norm.bias.grad])
        return result.detach(), x.grad, grads, norm.running_mean, norm.running_var

    rows = slice(RANK, None, 2)
    actual = run(nn.SyncBatchNorm(3), "xlite", rows)
    dist.all_reduce(actual[2])
    result, slope, *rest = run(nn.BatchNorm1d(3), "cpu", slice(None))
    assert_close([tensor.cpu() for tensor in actual], [result[rows], slope[rows], *rest])


def sharded():
    model = network("xlite")
    fully_shard(model[0])
    return fully_shard(model)


def fsdp_and_its_checkpoint():
    model, resumed = sharded(), sharded()
    optimizer, resumed_optimizer = optimizer_of(model), optimizer_of(resumed)
    assert_trained_as_one_process(train(model, "xlite", slice(RANK, None, 2), optimizer))

    names = ("model_state_dict", "optim_state_dict")
    dcp.save(dict(zip(names, get_state_dict(model, optimizer))), checkpoint_id=FOLDER / "saved")
    state = dict(zip(names, get_state_dict(resumed, resumed_optimizer)))
    dcp.load(state, checkpoint_id=FOLDER / "saved")
    set_state_dict(resumed, resumed_optimizer, **state)
    train(model, "xlite", slice(RANK, None, 2), optimizer)
    train(resumed, "xlite", slice(RANK, None, 2), resumed_optimizer)
    assert_close(weights(resumed), weights(model), rtol=0, atol=0)


def dtensor():
    mesh = init_device_mesh("xlite", (2,))
    left = distribute_tensor(sample(3, 4), mesh, [Shard(1)])
    right = distribute_tensor(sample(4, 5, seed=1), mesh, [Shard(0)])
    product = (left @ right).redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert product.to_local().is_xlite
    expected = sample(3, 4) @ sample(4, 5, seed=1)
    assert_close(product.redistribute(mesh, [Replicate()]).to_local().cpu(), expected)

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    assert_trained_as_one_process(train(parallelize_module(network("xlite"), mesh, plan), "xlite"))


def finished_collectives_land_with_no_wait():
    gloo = dist.new_group(backend="gloo")

    endings = [
        (None, dist.barrier),
        (gloo, dist.barrier),
        (None, lambda group: dist.barrier(group, async_op=True).wait()),
        (gloo, lambda group: (hidden_barrier(group), dist.monitored_barrier(group))),
        (gloo, lambda group: (hidden_barrier(group), torch.xlite.synchronize())),
        (gloo, lambda group: (hidden_barrier(group), torch.accelerator.synchronize())),
    ]
    for group, end in endings:
        kept, dropped = torch.ones(2).to("xlite"), torch.ones(2, 2).to("xlite")
        handle = dist.all_reduce(kept, group=group, async_op=True)
        dist.all_reduce(dropped[1], group=group, async_op=True)
        end(group)
        assert (kept.tolist(), dropped.tolist()) == ([2, 2], [[1, 1], [2, 2]])
        kept.zero_()
        handle.wait()
        assert kept.tolist() == [0, 0], "the result landed twice"


def hidden_barrier(group):
    """Wait for the group's collectives in Gloo itself, where xlite does not see it."""
    group._get_backend(torch.device("cpu")).barrier().wait()


def other_threads_run_while_a_future_is_awaited():
    x, signal = torch.ones(2).to("xlite"), FOLDER / "another thread ran"
    while RANK and not signal.exists():
        time.sleep(0.01)
    work = dist.all_reduce(x, async_op=True)
    threading.Timer(0.2, signal.touch).start()
    assert work.get_future().wait()[0].tolist() == [2, 2]


def a_forgotten_receive_warns():
    group = dist.new_group()
    if RANK == 0:
        dist.irecv(torch.ones(2).to("xlite"), 1, group)


def a_dead_peer_raises():
    model = DistributedDataParallel(network("xlite"))
    loss = model(sample(2, 4).to("xlite")).sum()
    if RANK:
        while not (FOLDER / "ready").exists():  # A barrier could itself fail from the exit.
            time.sleep(0.01)
        os._exit(0)
    (FOLDER / "ready").touch()
    with pytest.raises(RuntimeError, match="peer"):
        loss.backward()
    assert (torch.ones(1).to("xlite") + 1).item() == 2


if __name__ == "__main__":
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group(None, (FOLDER / "store").as_uri(), timeout, world_size=2, rank=RANK)
    # One rank compiles everything, and the other starts in the first tier.
    with torch.xlite.strict() if RANK else contextlib.nullcontext():
        collectives()
        a_group_named_gloo()
        strided_tensors_objects_and_polling()
        finished_collectives_land_with_no_wait()
        other_threads_run_while_a_future_is_awaited()
        a_forgotten_receive_warns()
        ddp()
        sync_batch_norm()
        dtensor()
        fsdp_and_its_checkpoint()
        a_dead_peer_raises()
