"""explain(), the warnings about slow loops, the profiler's entries and the compile notice."""

import io
import linecache
import threading
import warnings
from pathlib import Path
from unittest import mock

import torch
from support import TestCase, deferred, forget_programs, instantiate, run_python, sample
from torch.testing._internal.common_utils import parametrize

from torch_xlite.compiler import tiers
from torch_xlite.runtime import observers


@torch.library.custom_op("xlite_tests::on_cpu", mutates_args=(), device_types="cpu")
def on_cpu(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def source(line):
    return linecache.getline(*line).strip()


def keeping(kept):
    return lambda x: ((y := x.neg()).neg(), y if kept else None)


CHANGES = {
    "shape": (
        lambda x: x[:2].neg(),
        lambda x: x[:3].neg(),
        r"`self` has shape \[3, 5\], and had \[2",
    ),
    "dtype": (torch.neg, lambda x: x.view(torch.int32).neg(), "dtype torch.int32, and had"),
    "argument": (lambda x: x.sum(0), lambda x: x.sum(1), r"`dim` is \[1\], and was \[0\]"),
    "list": (lambda x: torch.cat([x] * 2), lambda x: torch.cat([x] * 3), "is 3 tensors, and was 2"),
    "op": (torch.neg, torch.exp, "op 0 is aten.exp.default.*, and was aten.neg.default"),
    "length": (torch.neg, lambda x: x.neg().neg(), "it has 2 ops, and had 1"),
    "kept": (keeping(False), keeping(True), "s1 of aten.neg.default.* is now kept by the caller"),
    "shared": (torch.neg, lambda x: (torch.xlite.to_jax(x), x.neg()), "shared with JAX, and was"),
}


class Fresh(TestCase):
    strict = False

    def setUp(self):
        super().setUp()
        forget_programs()
        self.enterContext(deferred())
        self.enterContext(mock.patch.object(observers, "repeats", observers.Repeats()))


class TestExplain(Fresh):
    def test_each_flush_has_its_line_and_cause(self, device):
        weight = torch.nn.Parameter(sample(3).to(device))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        with torch.xlite.explain() as report:
            for _ in range(2):
                optimizer.zero_grad()
                weight.square().sum().backward()
                optimizer.step()
                weight.sum().item()
        weight.neg().cpu()
        step = [
            ("weight.square().sum().backward()", "the backward pass ends"),
            ("optimizer.step()", "the optimizer step ends"),
            ("weight.sum().item()", "a value is read on the host"),
        ]
        self.assertEqual([(source(r.line), r.cause) for r in report.records], step * 2)
        ways = [(r.program, r.way) for r in report.records]
        self.assertEqual(ways, [(n, way) for way in ("compiled", "cached") for n in range(3)])
        self.assertIn("optimizer.step()\n  2 x flush: the optimizer step ends", str(report))

    @parametrize("change", CHANGES)
    def test_a_recompile_says_what_changed(self, device, change):
        *functions, expected = CHANGES[change]
        x = sample(4, 5).to(device)
        with torch.xlite.explain() as report:
            for function in functions:
                _results = function(x)
                torch.xlite.synchronize()
        self.assertEqual(report.records[0].change, None)
        self.assertRegex(report.records[1].change, expected)
        self.assertRegex(str(report), expected)

    def test_it_knows_earlier_programs_and_the_line_of_the_op(self, device):
        torch.ones(971).to(device).tanh().cpu()
        with torch.xlite.explain() as report:
            result = torch.ones(972).to(device).tanh()
            result.cpu()
        (record,) = report.records
        where = f"aten.tanh.default at {__file__}:{record.line.number - 1}"
        self.assertEqual(record.change, f"in {where}, `self` has shape [972], and had [971]")

    def test_fallbacks(self, device):
        with torch.xlite.explain() as report:
            on_cpu(sample(2).to(device))
        (record,) = report.records
        self.assertEqual(source(record.line), "on_cpu(sample(2).to(device))")
        self.assertIn("1 x fallback: xlite_tests.on_cpu.default, as it has no rule", str(report))

    def test_programs_are_shown_without_compiling(self, device):
        with torch.xlite.explain() as report:
            torch.xlite.call_jax(abs, sample(2).to(device).tanh()).cpu()
        self.assertIn(
            "t0 = tanh(s0)  # float32[2]\n    t1 = call_jax('abs', [t0])", report.graph(0)
        )
        self.assertRegex(report.stablehlo(0), r"(?s)stablehlo\.tanh.*stablehlo\.abs")
        self.assertEqual(torch.xlite.metrics().compiles, 1)

    def test_the_example(self, device):
        printed = run_python(Path(__file__).parents[1] / "examples" / "explain.py")
        self.assertRegex(printed, r"explain.py:14, `mat1` has shape \[5, 16\], and had \[8, 16\]")


class TestWarnings(Fresh):
    def warnings_of(self, step, steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for index in range(steps):
                step(index)
        self.assertEqual({w.category for w in caught} - {torch.xlite.PerformanceWarning}, set())
        self.assertEqual({w.filename for w in caught} - {__file__}, set())
        return [str(w.message) for w in caught]

    def test_a_loop_that_keeps_compiling(self, device):
        def step(index):
            x = torch.ones(2).to(device)
            for _ in range(index + 1):
                x = x.neg()
            x.cpu()

        (text,) = self.warnings_of(step, 18)
        self.assertRegex(text, r"a new program compiled 16 times.*torch\.xlite\.explain")

    def test_a_loop_that_keeps_falling_back(self, device):
        (text,) = self.warnings_of(lambda _: on_cpu(torch.ones(2).to(device)), 300)
        self.assertIn("xlite_tests.on_cpu.default run on the CPU", text)

    def test_a_loop_that_settles(self, device):
        self.assertEqual(self.warnings_of(lambda _: torch.ones(2).to(device).neg().cpu(), 300), [])

    def test_a_warning_turned_error_loses_nothing(self, device):
        observers.repeats._limits[observers.Way.COMPILED] = 1
        x = torch.ones(2).to(device).neg()
        with warnings.catch_warnings(), self.assertRaises(torch.xlite.PerformanceWarning):
            warnings.simplefilter("error")
            x.cpu()
        self.assertEqual(x.tolist(), [-1, -1])

    @parametrize("terminal", [False, True])
    def test_a_long_compile_says_so_on_a_terminal(self, device, terminal):
        said = threading.Event()

        class Stderr(io.StringIO):
            def isatty(self):
                return terminal

            def write(self, text):
                super().write(text)
                said.set()

        def slowly(*arguments, compile_graph=tiers.compile_graph):
            said.wait(30 if terminal else 0.1)
            return compile_graph(*arguments)

        self.enterContext(mock.patch.object(observers, "LONG_COMPILE_SECONDS", 0))
        self.enterContext(mock.patch.object(tiers, "compile_graph", slowly))
        with mock.patch("sys.stderr", Stderr()) as stderr:
            torch.ones(2).to(device).neg().exp().cpu()
        self.assertEqual("compiling a program of 2 ops" in stderr.getvalue(), terminal)


class TestProfiler(Fresh):
    def test_compiles_and_runs_are_separate_entries(self, device):
        x = sample(3).to(device).requires_grad_()
        with torch.profiler.profile() as profile:
            for _ in range(3):
                x.grad = None
                x.tanh().sum().backward()
            on_cpu(x.detach())
        entries = {e.key: e.count for e in profile.key_averages() if e.key.startswith("xlite::")}
        self.assertEqual(entries, {"xlite::compile": 1, "xlite::run": 3, "xlite::fallback": 1})
        self.assertIn("aten::tanh", profile.key_averages().table())


instantiate(TestExplain, globals())
instantiate(TestWarnings, globals())
instantiate(TestProfiler, globals())
