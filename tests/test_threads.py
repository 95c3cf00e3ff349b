"""Threads, forks, spawned processes and the end of the process."""

import copy
import gc
import multiprocessing
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import TestCase, deciding, filled, instantiate, run_python, sample
from torch.testing._internal.common_utils import parametrize
from torch.utils.data import DataLoader

from torch_xlite.graph.tape import tapes

SPAWNING = """
import torch, torch_xlite

def child(queue):
    queue.put((torch.ones(2, device="xlite") + 1).tolist())
    pending = torch.ones(2, device="xlite").exp()

if __name__ == "__main__":
    x = torch.ones(512, 512, device="xlite", requires_grad=True)
    assert x.sum().item() == 512 * 512
    context = torch.multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    process = context.Process(target=child, args=(queue,))
    process.start()
    process.join()
    print(process.exitcode, queue.get())

    (x @ x @ x).sum().backward()  # In flight at the exit.
    cycle = [x.exp()]  # Pending at the exit.
    cycle.append(cycle)
"""


def error_of(function):
    with pytest.raises(RuntimeError) as raised:
        function()
    return str(raised.value)


def in_forked_child(function):
    """What the function returns in a fork of this process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()), daemon=True)
    child.start()
    try:
        assert receiver.poll(120), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()


@pytest.mark.filterwarnings("ignore:os.fork")
class TestThreads(TestCase):
    strict = False  # Interleaved tapes never repeat.

    def run_at_once(self, share):
        """That share of the ops. The others are recorded, and then run op by op."""
        coin = random.Random(0).random
        self.enterContext(deciding(lambda: coin() < share, lambda: False))

    def switch_threads_often(self):
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)

    @parametrize("share", [1, 0.5, 0], name_fn=lambda share: str(int(100 * share)))
    def test_threads_train_side_by_side(self, device, share):
        self.run_at_once(share)
        model = filled(torch.nn.Linear(3, 2))

        def train(seed, where):
            net, x = copy.deepcopy(model).to(where), sample(4, 3, seed=seed).to(where)
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
            for _ in range(4):
                optimizer.zero_grad()
                F.hardswish(net(x)).square().mean().backward()
                optimizer.step()
            return net.weight.detach().cpu()

        self.switch_threads_often()
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(train, range(4), [device, device, device, "xlite:1"]))
        self.assertEqual(actual, [train(seed, "cpu") for seed in range(4)])

    @parametrize("share", [1, 0.5, 0], name_fn=lambda share: str(int(100 * share)))
    def test_tensors_are_freed_by_other_threads_and_by_the_collector(self, device, share):
        self.run_at_once(share)

        class Cycle:
            def __init__(self, tensor):
                self.tensor, self.itself = tensor, self

            def __del__(self):
                finalized.add_(self.tensor)

        self.switch_threads_often()
        self.addCleanup(gc.set_threshold, *gc.get_threshold())
        total, finalized = torch.zeros(2).to(device), torch.zeros(2).to(device)
        store = tapes[total.device.index].store
        stored = len(store.arrays) + len(store.hosts) + 2  # Those two may go to the tape.
        gc.set_threshold(23, 10, 10**6)
        with ThreadPoolExecutor(2) as pool:
            for step in range(1, 101):
                batch = [torch.ones(2).to(device) * 2]
                total += batch[0]
                Cycle(torch.ones(2).to(device))
                pool.submit(batch.clear)
                assert total.tolist() == [2 * step] * 2
        gc.collect()
        self.assertEqual(finalized.tolist(), [100, 100])
        torch.xlite.synchronize()
        self.assertLessEqual(len(store.arrays) + len(store.hosts), stored)

    def test_forked_workers_load_data_after_the_device_was_used(self, device):
        total = torch.zeros(2, device=device).add_(1)
        loader = DataLoader(torch.ones(8, 2), batch_size=2, num_workers=2, pin_memory=True)
        for _ in range(2):
            for batch in loader:
                total += batch.to(device, non_blocking=True).sum(0)
        self.assertEqual(total.tolist(), [17, 17])

    def test_a_forked_child_is_refused_even_while_the_parent_flushes(self, device):
        x, held, done = torch.ones(2).to(device), threading.Event(), threading.Event()

        def hold():
            with tapes[x.device.index].lock:
                held.set()
                done.wait()

        def errors():
            uses = [
                x.tolist,
                x.neg,
                x.neg_,
                torch.xlite.synchronize,
                lambda: x.copy_(torch.ones(2)),
            ]
            return list(map(error_of, uses)), torch.ones(2).sum().item()

        x.neg_()
        threading.Thread(target=hold).start()
        held.wait()
        try:
            found, on_cpu = in_forked_child(errors)
        finally:
            done.set()
        self.assertTrue(all("'spawn' start method" in error for error in found), found)
        self.assertEqual((on_cpu, x.tolist()), (2, [-1, -1]))


def test_spawning_and_leaving_with_work_pending(tmp_path):
    (path := tmp_path / "spawning.py").write_text(SPAWNING)
    assert run_python(path).strip() == "0 [2.0, 2.0]"


instantiate(TestThreads, globals())
