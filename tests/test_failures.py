"""A failed op and its dependents overwrite nothing, and their results never read as values."""

import copy
import io
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from support import (
    TestCase,
    deferred,
    filled,
    forget_programs,
    instantiate,
    on_cpu_backend,
    op_by_op,
    replayed,
    run_script,
    sample,
)
from torch import nn
from torch.testing._internal.common_utils import parametrize

from torch_xlite.compiler import build, tiers

DEPENDENTS = {
    "resize": lambda lost: lost.resize_(50),
    "deepcopy": copy.deepcopy,
    "dtype_view": lambda lost: lost.view(torch.uint8).clone(),
    "partial_fill": lambda lost: lost[0].zero_()._base,
    "partial_upload": lambda lost: lost[0].copy_(torch.ones(3))._base,
    "partial_out": lambda lost: torch.neg(torch.ones_like(lost[0]), out=lost[0])._base,
    "written_elsewhere": lambda lost: torch.zeros_like(lost)[0].copy_(lost[1])._base,
    "foreach": lambda lost: torch._foreach_add([lost], 2)[0],
    "other_device": lambda lost: lost.to("xlite:1"),
    "to_jax": lambda lost: torch.xlite.to_jax(lost),
    "divisor": lambda lost: 1 // lost.long().mul_(0),
}
OVERWRITES = {
    "fill": lambda lost: lost.t().fill_(1),
    "upload": lambda lost: lost.copy_(torch.ones(2, 3)),
    "copy": lambda lost: lost.copy_(torch.ones_like(lost)),
    "out": lambda lost: torch.abs(lost.new_ones(2, 3), out=lost),
}


# Each takes a buffer of four rows and an index that is out of range.
REFUSED = {
    "put": lambda x, bad: x.index_put_((bad,), x.new_tensor(5)),
    "accumulate": lambda x, bad: x.index_put_((bad,), x.new_tensor(5), accumulate=True),
    "index_copy": lambda x, bad: x.index_copy_(0, bad[1:], x.new_ones(1, 3)),
    "index_add": lambda x, bad: x.index_add_(0, bad, x.new_ones(2, 3)),
    "index_fill_of_a_view": lambda x, bad: x[:, 1].index_fill_(0, bad, 7),
    "scatter_of_a_transpose": lambda x, bad: x.t().scatter_(1, bad[None], 7),
    "scatter_mean": lambda x, bad: x.scatter_reduce_(
        0, bad[None], x[:1] + 1, "mean", include_self=False
    ),
    "out": lambda x, bad: torch.index_select(x + 1, 0, bad, out=x[:2]),
    "dependent_whole": lambda x, bad: x.add_(x[bad].sum()),
    "dependent_window": lambda x, bad: x[1:3].copy_(x[bad]),
    "dependent_columns": lambda x, bad: x[:2, ::2].copy_(x[bad][:, :2]),
    "dependent_copy": lambda x, bad: x.copy_(x[bad].repeat(2, 1)),
    "dependent_scatter": lambda x, bad: x.index_copy_(0, bad % 4, x[bad]),
    "dependent_foreach": lambda x, bad: torch._foreach_add_([x], [x[bad].repeat(2, 1)]),
    "dependent_decomposition": lambda x, bad: x.addr_(x[bad][0, :1].expand(4), x[0] + 1),
    "after_a_refused_write": lambda x, bad: x.index_fill_(0, bad, 7).add_(1),
}


def refusing(op):
    """Patch XLA to refuse each program that has the op."""

    def compile_graph(graph, backend):
        if any(signature.op is op for signature in graph.signatures):
            raise jax.errors.JaxRuntimeError("INTERNAL: refused")
        return build.compile_graph(graph, backend)

    return mock.patch.object(tiers, "compile_graph", compile_graph)


class TestFailures(TestCase):
    strict = False  # Some of these run op by op.

    def setUp(self):
        super().setUp()
        forget_programs()
        if on_cpu_backend():
            self.enterContext(deferred())

    def lose(self, device, cause):
        """A tensor whose value is lost, and a pattern for the error that it raises."""
        x = sample(2, 3).to(device)
        if cause == "compile":
            lost, pattern = x.exp(), "could not run aten.exp.*refused"
        else:
            lost, pattern = x.index_select(0, torch.tensor([0, 2]).to(device) * 1), "out of range"
        with refusing(torch.ops.aten.exp.default), self.assertRaisesRegex(Exception, pattern):
            torch.xlite.synchronize()
        return lost, pattern

    @parametrize("tier", [torch.xlite.strict, replayed, op_by_op], name_fn=lambda f: f.__name__)
    @parametrize("cause", ["index", "compile"])
    def test_a_lost_value_stays_lost_until_it_is_overwritten(self, device, cause, tier):
        with torch.xlite.strict():
            cases = {name: self.lose(device, cause) for name in (*DEPENDENTS, *OVERWRITES)}
        with tier():
            for name, derive in DEPENDENTS.items():
                lost, pattern = cases[name]
                with self.assertRaisesRegex(Exception, pattern, msg=name):
                    derive(lost).cpu()
                torch.xlite.synchronize()
            for name, overwrite in OVERWRITES.items():
                overwrite(cases[name][0])
                self.assertEqual(cases[name][0].cpu(), torch.ones(2, 3), msg=name)

    def test_a_failed_compile_loses_only_the_op_at_fault(self, device):
        weights = torch.ones(3).to(device)
        before = weights.add_(1) * 2 + 1
        lost = before.exp().sum()
        after = (weights * 3 + before).neg()
        weights.mul_(5)
        with refusing(torch.ops.aten.exp.default):
            self.assertRaisesRegex(RuntimeError, "could not run aten.exp", weights.tolist)
        self.assertEqual(
            [x.tolist() for x in (weights, before, after)], [[10] * 3, [5] * 3, [-11] * 3]
        )
        self.assertRaisesRegex(RuntimeError, "could not run aten.exp", lost.item)

    def test_a_rule_that_raises_loses_only_its_results_and_only_once(self, device):
        def run():
            x = torch.ones(3).to(device)
            return torch.tril(x.expand(3, 3)), x.add_(1)

        lost, kept = run()
        with mock.patch.object(jnp, "tril", side_effect=ValueError("broken")):
            self.assertRaisesRegex(RuntimeError, "could not lower aten.tril.*broken", kept.tolist)
        self.assertEqual(kept.tolist(), [2, 2, 2])
        self.assertRaisesRegex(RuntimeError, "could not lower", lost.tolist)
        again, kept = run()
        self.assertEqual(again.cpu(), torch.ones(3, 3).tril())

    def test_a_program_that_fails_as_it_runs(self, device):
        def explode(x):
            return jax.pure_callback(lambda _: 1 / 0, x, x)

        updated, kept = (torch.ones(3, device=device) for _ in range(2))
        torch.xlite.synchronize()
        lost = torch.xlite.call_jax(explode, updated.add_(1))
        kept += lost
        for _ in range(2):
            self.assertRaisesRegex(RuntimeError, "results are lost", lost.tolist)
        self.assertEqual((updated.tolist(), kept.tolist()), ([2] * 3, [1] * 3))

    @parametrize("tier", ["compiled", "op_by_op"])
    @parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_refused_write_leaves_the_buffer_as_it_was(self, device, dtype, tier):
        host = sample(4, 3).to(dtype)
        with replayed() if tier == "op_by_op" else torch.xlite.strict():
            for index in (4, 3):  # The second finds the program of the first, and is in range.
                buffers = {name: host.to(device).mul_(2) for name in REFUSED}
                for name, write in REFUSED.items():
                    write(buffers[name], torch.tensor([0, index]).to(device) * 1)
                if index == 4:
                    self.assertRaisesRegex(IndexError, "out of bounds", torch.xlite.synchronize)
                for name, write in REFUSED.items():
                    expected = host * 2
                    if index == 3:
                        write(expected, torch.tensor([0, 3]))
                    self.assertEqual(buffers[name].cpu(), expected, msg=name)

    def test_a_write_that_runs_at_once_is_refused_whole(self, device):
        with op_by_op():
            for name, write in REFUSED.items():
                buffer = sample(4, 3).to(device)
                with self.assertRaisesRegex(Exception, "out of (bounds|range)", msg=name):
                    write(buffer, torch.tensor([0, 4]).to(device))
                self.assertEqual(buffer.cpu(), sample(4, 3), msg=name)

    def test_a_guarded_write_stays_in_place(self, device):
        table, index = torch.zeros(1 << 16, 8, device=device), torch.tensor([1, 5]).to(device)
        torch.xlite.synchronize()
        with torch.xlite.strict(), torch.xlite.explain() as report:
            row = table[index + 1] + 1
            table[index + 2] = row
            table[7:9] = row
            table.index_copy_(0, index[:1] * 1, row[:1])
            self.assertEqual(table[:10, 0].tolist(), [0, 1, 0, 1, 0, 0, 0, 1, 1, 0])
        self.assertNotRegex(report.stablehlo(0), "select.*(65536x8|524288)")

    def test_a_write_that_fails_halfway(self, device):
        for tier in (op_by_op, replayed, torch.xlite.strict):
            with tier():
                x = torch.tensor([8, 8]).to(device).add_(0)
                with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
                    x //= torch.tensor([2, 0]).to(device)
                    x.tolist()
                self.assertEqual(x.tolist(), [8, 8])

    def test_a_write_from_a_lost_tensor_is_refused_aloud(self, device):
        (lost, pattern), total = self.lose(device, "index"), torch.ones(()).to(device)
        total += lost.sum()
        self.assertRaisesRegex(IndexError, pattern, total.item)
        self.assertEqual(total.add_(1).item(), 2)

    @parametrize("accumulated", [False, True])
    def test_the_documented_loop_skips_only_the_bad_batch(self, device, accumulated):
        start = filled(nn.Sequential(nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))

        def train(ids):
            model = copy.deepcopy(start).to(ids.device)
            optimizer, skipped = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
            for batch in range(5):
                try:
                    optimizer.zero_grad(set_to_none=not accumulated)
                    F.cross_entropy(model(ids + (50 if batch == 2 else batch)), ids % 3).backward()
                    optimizer.step()
                except IndexError:
                    skipped.append(batch)
            torch.save(model.state_dict(), io.BytesIO())
            return skipped, list(model.parameters()), model[1].running_mean, model[1].running_var

        with torch.xlite.strict():
            self.assertMatchesCpu(train, device, torch.arange(12) % 5)

    def test_an_error_goes_to_its_own_thread_and_to_readers(self, device):
        table, bad = sample(4, 3).to(device), torch.tensor([4]).to(device)
        with ThreadPoolExecutor(1) as other:
            lost = other.submit(lambda: table[bad * 1]).result()
            self.assertEqual((table * 2).cpu(), sample(4, 3) * 2)
            self.assertRaises(IndexError, other.submit(torch.xlite.synchronize).result)
            self.assertRaises(IndexError, lost.cpu)

            lost = other.submit(lambda: table[bad * 1]).result()
            self.assertRaises(IndexError, lost.cpu)
            other.submit(torch.xlite.synchronize).result()

            other.submit(lambda: table.index_fill_(0, bad * 1, 0)).result()
            self.assertEqual(table.add_(1).cpu(), sample(4, 3) + 1)
            self.assertRaises(IndexError, other.submit(torch.xlite.synchronize).result)

    def test_an_error_in_a_backward_pass_goes_to_its_caller(self, device):
        x = torch.ones(2, device=device, requires_grad=True)
        y = x * 2
        y.register_hook(lambda grad: grad[torch.tensor([0, 2]).to(device) * 1])
        with self.assertRaisesRegex(IndexError, "out of bounds"):
            y.sum().backward()
            torch.xlite.synchronize()

    def test_integer_division_by_zero(self, device):
        x = torch.tensor([4, 0]).to(device)
        lost, kept = 8 // x, x + 1
        self.assertRaisesRegex(RuntimeError, "ZeroDivisionError", kept.tolist)
        self.assertEqual(kept.tolist(), [5, 1])
        self.assertRaisesRegex(RuntimeError, "ZeroDivisionError", lost.tolist)

    def test_a_failed_cholesky(self, device):
        x = -torch.eye(2).to(device)
        with self.assertRaisesRegex(torch.linalg.LinAlgError, "not positive-definite"):
            torch.linalg.cholesky(x).cpu()
        self.assertEqual(torch.linalg.cholesky(-4 * x).cpu(), 2 * torch.eye(2))

    def test_an_optimizer_refuses_lost_gradients(self, device):
        weights = torch.ones(2, 3, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=1)
        weights.grad, pattern = self.lose(device, "index")
        self.assertRaisesRegex(IndexError, pattern, optimizer.step)
        weights.grad.fill_(3)
        optimizer.step()
        self.assertEqual(weights.cpu(), torch.full((2, 3), -2.0))

    @parametrize("by_keyword", [False, True])
    def test_a_bad_batch_within_a_closure_leaves_the_weights_intact(self, device, by_keyword):
        weights = torch.ones(2, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=1)

        def step(index):
            def closure():
                optimizer.zero_grad()
                loss = weights.index_select(0, torch.tensor([index], device=device) * 1).sum()
                loss.backward()
                return loss

            return optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)

        self.assertRaisesRegex(IndexError, "out of range", step, 2)
        self.assertEqual((step(1).item(), weights.tolist()), (1, [1, 0]))


@pytest.mark.parametrize("met", [False, True])
def test_an_error_that_nobody_met_is_printed_at_exit(met):
    script = f"""if True:
        import contextlib, torch, torch_xlite
        x = torch.zeros(3, device="xlite")
        x[torch.tensor([9]).to("xlite") + 1] = 1
        with contextlib.suppress(IndexError):
            {met} and x.cpu()
    """
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"XLITE_STRICT": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert ("index 10 is out of bounds" in done.stderr) != met


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="The cap is Linux's")
def test_running_out_of_memory_under_a_cap():
    script = """
        import pytest, resource, torch, torch_xlite
        weights, column = torch.ones(3).to("xlite"), torch.ones(2**13, 1).to("xlite")
        (column + column.t())[:, 0].sum().item()
        large = [column + column.t() for _ in range(6)]  # Each has 256 MiB.
        weights.add_(1)

        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        pytest.raises(torch.OutOfMemoryError, weights.tolist)
        assert weights.tolist() == [2, 2, 2]
        assert large[0][-1, -1].item() == 2
        pytest.raises(torch.OutOfMemoryError, large[-1][0, 0].item)
        pytest.raises(torch.OutOfMemoryError, lambda: torch.ones(2**29, device="xlite")[0].item())
        del large
        assert (column + column.t())[-1, -1].item() == 2
    """
    run_script(script, MALLOC_ARENA_MAX="1", XLITE_STRICT="1")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="The cap is Linux's")
def test_a_result_leaves_memory_for_the_compiler():
    script = """
        import pytest, resource, torch, torch_xlite
        column = torch.ones(2**13, 1).to("xlite")
        first = column + column.t()
        torch.xlite.synchronize()

        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28 + 2**24, resource.RLIM_INFINITY))
        second = column + column.t()
        pytest.raises(torch.OutOfMemoryError, torch.xlite.synchronize)
        assert first[-1, -1].item() == 2
    """
    run_script(script, MALLOC_ARENA_MAX="1", XLITE_STRICT="1")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="The cap is Linux's")
def test_running_out_of_memory_in_the_first_tier():
    script = """
        import pytest, resource, torch, torch_xlite
        column = torch.ones(2**15, 1, device="xlite")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        pytest.raises(torch.OutOfMemoryError, torch.add, column, column.t())
        pytest.raises(torch.OutOfMemoryError, torch.ones, 2**29, device="xlite")
        assert column.sum().item() == 2**15
    """
    run_script(script, MALLOC_ARENA_MAX="1")


instantiate(TestFailures, globals())
