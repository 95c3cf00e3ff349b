"""A tensor goes through a queue of torch.multiprocessing, by value."""

import pytest
import torch
from support import sample


def double(inbox, outbox):
    import torch_xlite  # noqa: F401

    tensors = inbox.get()
    with torch.no_grad():
        outbox.put([x.mul_(2) for x in tensors])


def test_there_and_back():
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=double, args=(inbox, outbox), daemon=True)
    child.start()
    table = sample(4, 3).to("xlite")
    sent = [table[1:].t(), torch.nn.Parameter(table.bfloat16()), table.clone().requires_grad_()]
    inbox.put(sent)
    child.join(300)  # They outlast their sender.
    for before, after in zip(sent, outbox.get(timeout=1), strict=True):
        assert (type(after), after.requires_grad) == (type(before), before.requires_grad)
        torch.testing.assert_close(after, before * 2)
    assert torch.equal(table.cpu(), sample(4, 3))


def test_a_tensor_with_a_history_is_refused_as_on_the_cpu():
    queue = torch.multiprocessing.SimpleQueue()
    with pytest.raises(RuntimeError, match="Cowardly refusing"):
        queue.put(torch.ones(2, device="xlite", requires_grad=True) * 2)
