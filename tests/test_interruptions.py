"""Ctrl-C, signal handlers and finalizers, at each moment at which Python could run them."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
from inspect import CO_GENERATOR
from unittest import mock

import jax
import torch
import torch.nn.functional as F
from support import TestCase, forget_programs, instantiate, replayed, run_script, sample
from torch.testing._internal.common_utils import parametrize

import torch_xlite
from torch_xlite.compiler import build
from torch_xlite.graph.tape import tapes

PACKAGE = torch_xlite.__path__[0]


def disturb(function, moment, disturbance):
    """Send a signal at that call or return within the function. False if it has fewer.

    Its handler is the disturbance, which Python runs at once unless it is held back.
    """
    moments, reached = itertools.count(), []

    def watch(frame, event, _):
        code = frame.f_code
        # Python also reports a call when it closes a generator, where it runs no handler.
        real = event == "c_return" or (event == "call" and not code.co_flags & CO_GENERATOR)
        if real and code.co_filename.startswith(PACKAGE) and next(moments) == moment:
            reached.append(True)
            send()

    with handling(lambda *_: disturbance()) as send, contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(watch)
            function()
        finally:
            sys.setprofile(None)
    return bool(reached)


def press_ctrl_c():
    raise KeyboardInterrupt


def time_out(number, frame):
    raise TimeoutError


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield lambda: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


def preceded(owner, name, action):
    """Patch a function so that its first call does the action first."""
    original, actions = getattr(owner, name), [action]

    def call(*args, **kwargs):
        while actions:
            actions.pop()()
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, call)


class TestInterruptions(TestCase):
    strict = False  # Some of these run op by op.

    def setUp(self):
        super().setUp()
        forget_programs()

    def sweep(self, device, disturbance, stride=1):
        """Disturb a flush that donates, frees, changes a dtype and fails a check."""
        for moment in itertools.count(0, stride):
            weights, spare = torch.ones(2).to(device), torch.ones(2).to(device)
            retyped, index = torch.ones(2).to(device), torch.tensor([1]).to(device)
            total = weights.add_(spare) + spare
            retyped.view(torch.int32).fill_(7)
            lost = weights.index_select(0, index + 1)
            del spare

            def flush():
                with contextlib.suppress(IndexError):
                    torch.xlite.synchronize()

            reached = disturb(flush, moment, lambda w=weights: disturbance(w))
            flush()
            self.assertRaises(IndexError, lost.tolist)
            assert total.tolist() == [3, 3], moment
            assert retyped.view(torch.int32).add(1).tolist() == [8, 8], moment
            yield weights.tolist(), reached
            if not reached:
                self.assertGreater(moment, 50)
                return

    def tier(self, name):
        self.enterContext(replayed() if name == "op_by_op" else torch.xlite.strict())
        return 5 if name == "op_by_op" else 1

    @parametrize("tier", ["compiled", "op_by_op"])
    def test_ctrl_c_in_a_flush(self, device, tier):
        for weights, _ in self.sweep(device, lambda _: press_ctrl_c(), self.tier(tier)):
            assert weights == [2, 2]

    @parametrize("tier", ["compiled", "op_by_op"])
    def test_a_handler_uses_the_device_within_a_flush(self, device, tier):
        def handler(weights):
            with contextlib.suppress(IndexError):
                torch.xlite.synchronize()
            assert weights.tolist() == [2, 2]
            weights.mul_(5).tolist()

        for weights, reached in self.sweep(device, handler, self.tier(tier)):
            assert weights == ([10, 10] if reached else [2, 2])

    @parametrize("disturbance", [press_ctrl_c, torch.xlite.synchronize], lambda f: f.__name__)
    @parametrize("write", ["add", "upload"])
    def test_a_write_happens_wholly_or_not_at_all(self, device, write, disturbance):
        self.tier("compiled")
        table = torch.arange(4.0).view(4, 1).to(device)
        call = (lambda x: x.add_(2)) if write == "add" else (lambda x: x.copy_(torch.tensor([3])))
        call(torch.tensor([1]).to(device))
        for moment in itertools.count():
            x = torch.tensor([1]).to(device)
            table.neg()
            reached = disturb(lambda x=x: call(x), moment, disturbance)
            seen = x.item()
            assert seen == 3 or (seen == 1 and disturbance is press_ctrl_c), moment
            assert F.embedding(x, table).item() == seen, moment
            if not reached:
                break

    @parametrize("op", [torch.atan, F.hardswish, torch.logit], lambda f: f.__name__)
    def test_ctrl_c_while_a_call_is_planned(self, device, op):
        self.tier("compiled")
        host, results = sample(3, 11, 2).sigmoid(), []
        x, count = host.to(device), torch.zeros(()).to(device)
        for steps in itertools.count(1):
            reached = disturb(lambda: results.append(op(x)), 7 * steps, press_ctrl_c)
            assert count.add_(1).item() == steps
            if not reached:
                break
        self.assertGreater(steps, 10)
        self.assertEqual(results[-1].cpu(), op(host))

    @parametrize("stage", [(build, "emit"), (jax.stages.Lowered, "compile")], lambda s: s[1])
    def test_signals_in_a_compile(self, device, stage):
        self.tier("compiled")
        x, saved, timed_out = torch.ones(3).to(device).add_(1), [], threading.Event()

        def interrupt():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert timed_out.wait(60)

        with handling(time_out), preceded(*stage, interrupt):
            self.assertRaises(TimeoutError, x.tolist)
            timed_out.set()
        self.assertEqual((x.tolist(), torch.xlite.metrics().compiles), ([2, 2, 2], 1))

        def save(*_):
            timed_out.set()
            saved.append(x.tolist())

        timed_out.clear()
        with handling(save), preceded(*stage, interrupt):
            self.assertEqual([x.neg_().tolist()], saved)
        self.assertEqual(saved, [[-2, -2, -2]])

    def test_ctrl_c_stops_a_tape_that_runs_op_by_op(self, device):
        self.tier("op_by_op")
        x, negate = torch.ones(3).to(device).add_(1).neg_(), torch.ops.aten.neg_.default
        with (
            handling(signal.default_int_handler) as send,
            preceded(torch.ops.aten.add_.Tensor, "_op", send),
            mock.patch.object(negate, "_op", side_effect=negate._op) as later,
        ):
            self.assertRaises(KeyboardInterrupt, x.tolist)
            later.assert_not_called()
        self.assertEqual(x.tolist(), [-2, -2, -2])

    def test_a_timeout_is_not_blamed_on_an_op_that_runs_op_by_op(self, device):
        self.tier("op_by_op")
        x = torch.ones(3).to(device).add_(1)
        with handling(time_out) as send, preceded(torch.ops.aten.add_.Tensor, "_op", send):
            self.assertRaises(TimeoutError, x.tolist)
        self.assertEqual(x.tolist(), [2, 2, 2])

    @parametrize("disturbance", [press_ctrl_c, torch.xlite.synchronize], lambda f: f.__name__)
    def test_a_tensor_changes_tier_wholly_or_not_at_all(self, device, disturbance):
        for moment in itertools.count():
            with torch.xlite.strict():
                x = torch.ones(2).to(device).add_(1)
            tapes[0].ledger.reset()  # Or it would come to record the op.
            reached = disturb(x.neg_, moment, disturbance)
            with torch.xlite.strict():
                assert (x * x).tolist() == [4, 4], moment
            if not reached:
                break
        self.assertGreater(moment, 50)

    def test_handlers_and_finalizers_are_kept_out_of_a_capture(self, device):
        count = torch.zeros(()).to(device)

        class Cycle:
            def __del__(self):
                count.add_(1)

        def decomposition():
            garbage = Cycle()
            garbage.itself = garbage
            del garbage
            send()
            return [[] for _ in range(10 * gc.get_threshold()[0])]

        with handling(lambda *_: count.add_(10)) as send:
            capture, _ = tapes[count.device.index].captured(decomposition)
        gc.collect()
        self.assertEqual((capture.entries, count.item()), ([], 11))


def test_ctrl_c_during_a_compile_ends_the_process_cleanly():
    script = """
        import os, signal, sys, threading, time, pytest, torch, torch_xlite
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def press():
            frames = lambda: sys._current_frames().values()
            while not any("backend_compile" in frame.f_code.co_name for frame in frames()):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0).to("xlite")
        loss = layer(torch.randn(4, 8, 16).to("xlite")).sum()
        threading.Thread(target=press, daemon=True).start()
        pytest.raises(KeyboardInterrupt, loss.item)
        sys.last_value = None  # As if nothing had caught it.
    """
    run_script(script, XLITE_STRICT="1")


def test_ctrl_c_during_a_collection_is_not_swallowed():
    script = """
        import gc, signal, pytest, torch_xlite
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            for _ in range(20):
                gc.collect()
    """
    run_script(script)


def test_handlers_in_c_and_the_collectors_settings_are_left_as_they_were():
    script = """
        import faulthandler, gc, signal, sys, torch, torch_xlite
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        gc.set_threshold(123, 4, 5)
        torch.ones(2).to("xlite").tolist()
        signal.raise_signal(signal.SIGUSR1)
        print(gc.get_threshold())
    """
    printed = run_script(script, XLITE_STRICT="1")
    assert "most recent call first" in printed and "handled\n(123, 4, 5)" in printed


instantiate(TestInterruptions, globals())
