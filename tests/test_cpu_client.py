"""The CPU backend's own client: denormal numbers, and threads."""

import threading
from unittest import mock

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from support import TestCase, instantiate, run_script, sample
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize

from torch_xlite.graph import executor
from torch_xlite.graph.tape import tapes

OF_TINY = """abs asin asinh atan atanh ceil erf erfinv expm1 floor log log10 log1p log2 logit
    reciprocal relu rsqrt sign sin sinh sqrt tan tanh""".split()  # noqa: SIM905


class TestCpuClient(TestCase):
    def assertKeepsTiny(self, functions, device, x):
        """Each result is the CPU's but for its last bits, which a denormal has few of."""
        limits = torch.finfo(x.dtype)
        results = {name: f(x.to(device)) for name, f in functions.items()}
        for name, f in functions.items():
            tolerance = {"rtol": 16 * limits.eps, "atol": 2 * limits.tiny * limits.eps}
            self.assertEqual(results[name].cpu(), f(x), **tolerance, msg=lambda m, n=name: n + m)

    @parametrize("size", [5, 300_000])
    @dtypes(torch.float32, torch.float64, torch.bfloat16)
    def test_arithmetic_keeps_denormals(self, device, dtype, size):
        def run(x):
            return x * 2, x + x, x / 3, x > 0, x.double(), x.amax(), x.clamp(min=0)

        x = (sample(size, dtype=torch.float64) * torch.finfo(dtype).tiny / 4).to(dtype)
        self.assertMatchesCpu(run, device, x, rtol=0, atol=0)

    @dtypes(torch.float32, torch.float64)
    def test_functions_of_denormals(self, device, dtype):
        x = torch.tensor([0.9, 0.01, 1e-5, -0.3, 0, 3], dtype=dtype) * torch.finfo(dtype).tiny
        functions = {name: getattr(torch, name) for name in OF_TINY}
        functions |= {"pow": lambda x: x**0.3, "xlogy": lambda x: torch.xlogy(2, x)}
        functions |= {"frexp": lambda x: x.frexp()[0], "hypot": lambda x: x.hypot(x)}
        functions |= {"product": lambda x: x.expand(40, 6) @ torch.ones_like(x).diag()}
        self.assertKeepsTiny(functions, device, x)

    @dtypes(torch.float32, torch.float64)
    def test_functions_that_end_in_denormals(self, device, dtype):
        x = torch.finfo(dtype).tiny * torch.ones(1, dtype=dtype)
        x = x.log().round() + torch.tensor([2, 0.5, -1, -5, -12, -40, -300], dtype=dtype)
        functions = {"exp": torch.exp, "exp2": lambda x: (x * 1.5).exp2(), "softplus": F.softplus}
        functions["softmax"] = lambda x: torch.stack([x, x - x]).softmax(0)
        self.assertKeepsTiny(functions, device, x)

    def test_a_tiny_epsilon_guards_a_logarithm(self, device):
        p = torch.tensor([0.25, 0.75, 0.0])
        self.assertMatchesCpu(lambda p: -(p * (p + 1e-40).log()).sum(), device, p)

    def test_the_users_jax_still_flushes_them(self, device):
        self.assertGreater((torch.full((2,), 1e-40).to(device) * 2).sum().item(), 0)
        self.assertEqual(float((jnp.full(2, 1e-40, "float32") * 2)[0]), 0, rtol=0, atol=0)

    def test_it_follows_set_num_threads(self, device):
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        host = sample(300, 300).round()
        x, total = host.to(device), torch.zeros(300, 300, device=device)
        for step, threads in enumerate((1, 3, 1), start=1):
            torch.set_num_threads(threads)
            self.assertEqual(total.add_(x @ x).cpu(), step * (host @ host))
            self.assertEqual(tapes[0].backend.threads, threads)

    def test_only_a_quick_program_runs_on_the_calling_thread(self, device):
        def note(*arguments, execute=executor._execute):
            threads.append(threading.current_thread() is threading.main_thread())
            return execute(*arguments)

        x, threads = torch.ones(11).to(device), []
        x.neg().tolist()
        with mock.patch.object(executor, "_execute", note):
            for limit in (60, 0):
                with mock.patch.object(executor, "BRIEF", limit):
                    self.assertEqual(x.neg().tolist(), [-1] * 11)
        self.assertEqual(threads, [True, False])


def test_it_follows_omp_num_threads():
    script = """
        import pathlib, torch, torch_xlite
        torch.ones(2, device="xlite").sum().item()
        names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        print(sum("XLAEigen" in name for name in names))
    """
    assert run_script(script, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1").strip() == "1"


instantiate(TestCpuClient, globals())
