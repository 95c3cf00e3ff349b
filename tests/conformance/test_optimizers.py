"""Every entry of PyTorch's optim_db against the CPU, in its plain, foreach and fused forms."""

import copy

import pytest
import support
import torch
from conformance import selection
from torch.testing._internal.common_optimizers import optim_db, optims

pytestmark = pytest.mark.filterwarnings("ignore")

DENSE = [info for info in optim_db if not info.only_supports_sparse_grads]
# RAdam changes its formula in the sixth step.
STEPS, SETTLED = 10, 8


def having(form):
    return optims([i for i in DENSE if form in i.supported_impls], selection.float_dtypes())


def train(info, options, device, dtype):
    """The parameters and states after some steps, and the count of compiles after each."""
    shapes = [(3, 4), (2, 3)] + [(5,), ()] * (info.name != "Muon")
    starts = [support.sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    parameters = [torch.nn.Parameter(start.to(device, dtype)) for start in starts]
    optimizer = info.optim_cls(parameters, **copy.deepcopy(options))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def closure():
        optimizer.zero_grad()
        loss = sum((p - 3).square().sum() + p.sin().sum() for p in parameters)
        loss.backward()
        return loss

    compiles = []
    for _ in range(2 if info.step_requires_closure else STEPS):
        optimizer.step(closure)
        schedule.step()
        compiles.append(torch.xlite.metrics().compiles)
    # LBFGS converges here, and its history then holds differences of rounding errors.
    states = [] if info.name == "LBFGS" else [optimizer.state[p] for p in parameters]
    return (parameters, states), compiles


class TestOptimizers(support.TestCase):
    def compare(self, device, dtype, info, **form):
        # The database offers its capturable configurations to CUDA only.
        cases = info.optim_inputs_func("cuda", dtype)
        for _, case in selection.some(cases, 2, info.name, form):
            options = {**case.kwargs, **form}
            on_cpu = {name: value for name, value in options.items() if name != "capturable"}
            if form.get("foreach") and options.get("capturable"):
                on_cpu["foreach"] = False  # It takes tensors as hyperparameters only if capturable.
            with self.subTest(case.desc):
                actual, compiles = train(info, options, device, dtype)
                self.assertEqual(actual, train(info, on_cpu, "cpu", dtype)[0])
                self.assertEqual(len(set(compiles[SETTLED - 1 :])), len(compiles) >= SETTLED)

    @optims(DENSE, selection.float_dtypes())
    def test_plain(self, device, dtype, optim_info):
        form = {"foreach": False} if "foreach" in optim_info.supported_impls else {}
        self.compare(device, dtype, optim_info, **form)

    @having("foreach")
    def test_foreach(self, device, dtype, optim_info):
        self.compare(device, dtype, optim_info, foreach=True)

    @having("fused")
    def test_fused(self, device, dtype, optim_info):
        self.compare(device, dtype, optim_info, fused=True)


support.instantiate(TestOptimizers, globals())
