"""torch.compile, torch.func, custom functions and ops, and tracing."""

from unittest import mock

import torch
from support import TestCase, filled, instantiate, put, run_script, sample
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


def network(device):
    return filled(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh())).to(device)


class TestCompile(TestCase):
    def setUp(self):
        super().setUp()
        torch.compiler.reset()

    @parametrize("backend", ["inductor", "xlite", "aot_eager"])
    def test_forward_and_backward(self, device, backend):
        def run(x):
            model = network(x.device)
            call = torch.compile(model, backend=backend, fullgraph=True) if x.is_xlite else model
            result = call(x)
            result.square().sum().backward()
            return result, model[0].weight.grad

        self.assertMatchesCpu(run, device, sample(2, 3))

    def test_it_runs_the_program_of_the_plain_call(self, device):
        model, x = network(device).requires_grad_(False), sample(2, 3).to(device)
        expected = model(x).cpu()
        torch.xlite.reset_metrics()
        self.assertEqual(torch.compile(model, mode="reduce-overhead")(x).cpu(), expected)
        self.assertEqual((torch.xlite.metrics().compiles, torch.xlite.metrics().executions), (0, 1))

    def test_a_graph_that_only_creates_tensors(self, device):
        self.assertEqual(torch.compile(lambda: torch.ones(2, device=device) + 1)().tolist(), [2, 2])

    def test_inductor_asked_for_by_name(self, device):
        function = torch._dynamo.optimize("inductor")(lambda x: x.sin() + 1)
        self.assertEqual(function(sample(2).to(device)).cpu(), sample(2).sin() + 1)

    def test_cpu_graphs_still_go_to_inductor(self, device):
        with mock.patch("torch._inductor.compile_fx.compile_fx", return_value=lambda x: ["theirs"]):
            self.assertEqual(torch.compile(lambda x: x + 1)(sample(2)), "theirs")
            by_name = torch._dynamo.optimize("inductor")(lambda x: x + 2)
            self.assertEqual(by_name(sample(2)), "theirs")

    def test_dynamic_shapes_mutation_and_checkpoints(self, device):
        def function(x, total):
            total[1:].add_(x.detach().sum())
            return checkpoint(torch.tanh, x, use_reentrant=False) * x.shape[0]

        def run(*inputs):
            call = torch.compile(function, dynamic=True) if inputs[0].is_xlite else function
            total = inputs[0].new_zeros(3)
            return [torch.autograd.grad(call(x, total).sum(), x) for x in inputs], total

        self.assertMatchesCpu(run, device, sample(3).requires_grad_(), sample(5).requires_grad_())

    @parametrize("backend", ["inductor", "xlite"])
    def test_a_checkpoint_recomputes_the_same_dropout_mask(self, device, backend):
        def inner(x):
            return checkpoint(nn.functional.dropout, x, use_reentrant=False)

        @torch.compile(backend=backend, fullgraph=True)
        def function(x):
            return checkpoint(inner, x, use_reentrant=True)

        ones = torch.ones(64).to(device).requires_grad_()
        kept = function(ones)
        kept.sum().backward()
        self.assertEqual(set(kept.tolist()), {0, 2})
        self.assertEqual(ones.grad.tolist(), kept.tolist())

    def test_autocast_within(self, device):
        @torch.compile(fullgraph=True)
        def function(x):
            with torch.autocast("xlite", torch.bfloat16):
                return x @ x

        expected = torch.full((2, 2), 2, dtype=torch.bfloat16)
        self.assertEqual(function(torch.ones(2, 2).to(device)).cpu(), expected)

    def test_only_the_users_frames_are_traced(self, device):
        traced = []

        def backend(graph, _):
            traced.append(graph)
            return graph.forward

        @torch.compile(backend=backend)
        def function(x):
            # Each of these calls back into Python, outside any graph.
            copy = x.cpu()
            torch._dynamo.graph_break()
            print_ = repr(x)
            torch.xlite.synchronize()
            return torch.xlite.call_jax(abs, x).tolist(), copy, print_

        before = len(torch._dynamo.convert_frame.input_codes.seen)
        self.assertEqual(function(-torch.ones(11, 1).to(device))[0], [[1]] * 11)
        seen = [code() for code in torch._dynamo.convert_frame.input_codes.seen[before:]]
        files = {code.co_filename for code in seen if code}
        self.assertIn(__file__, files)
        self.assertEqual([name for name in files if "torch_xlite/" in name or "jax/" in name], [])

    def test_a_compiled_training_step_settles(self, device):
        def train(device, compile):
            model = network(device)
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

            @compile
            def step(x):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()

            for index in range(5):
                if index == 3:
                    torch.xlite.reset_metrics()
                step(sample(2, 3, seed=index).to(device))
            return model[0].weight.cpu()

        expected, counter = train("cpu", lambda step: step), CompileCounter()
        self.assertEqual(train(device, torch.compile(backend=counter)), expected, atol=1e-4, rtol=0)
        self.assertGreater(counter.frame_count, 0)
        self.assertEqual(torch.xlite.metrics().compiles, 0)

    def test_the_compiler_is_not_imported_until_it_is_used(self, device):
        script = """
            import sys, torch, torch_xlite
            (torch.ones(2, device="xlite") + 1).tolist()
            print([name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules])
            print("xlite" in torch.compiler.list_backends())
        """
        self.assertEqual(run_script(script).split(), ["[]", "True"])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@torch.library.custom_op("xlite_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("xlite_tests::count_on_cpu", mutates_args=["total"], device_types="cpu")
def count_on_cpu(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += 1
    return torch.from_numpy(x.numpy().cumsum())


@torch.library.custom_op("xlite_tests::magnitude", mutates_args=(), device_types="cpu")
def magnitude(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(abs(x.numpy()))


magnitude.register_kernel("xlite", lambda x: torch.xlite.call_jax(abs, x))
doubled.register_autograd(lambda _, grad: doubled(grad))
doubled.register_fake(torch.empty_like)


class TestTransforms(TestCase):
    def test_per_sample_gradients(self, device):
        def run(batch):
            model = network(batch.device)

            def loss(weights, x):
                return torch.func.functional_call(model, weights, x).square().sum()

            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch)

        self.assertMatchesCpu(run, device, sample(5, 3))

    def test_forward_mode_and_hessians(self, device):
        def function(x):
            return (x.tanh() * x.exp()).sum()

        def run(x, tangent):
            return torch.func.jvp(function, (x,), (tangent,)), torch.func.hessian(function)(x)

        self.assertMatchesCpu(run, device, sample(3), sample(3, seed=1))

    @parametrize("cell", [nn.LSTMCell, nn.GRUCell], name_fn=lambda cell: cell.__name__)
    def test_forward_mode_through_a_recurrent_cell(self, device, cell):
        def derivative(x):
            return torch.func.jvp(filled(cell(3, 2)).to(x.device), (x,), (x,))

        self.assertMatchesCpu(derivative, device, sample(2, 3))

    def test_custom_functions_and_ops(self, device):
        def run(x):
            result = doubled(Cube.apply(x))
            return result, torch.autograd.grad(result.sum(), x)

        self.assertMatchesCpu(run, device, sample(3).requires_grad_())

    def test_a_custom_op_with_a_kernel_in_jax(self, device):
        self.assertMatchesCpu(magnitude, device, sample(4))

    def test_fake_tensors_touch_no_device(self, device):
        before = torch.xlite.memory_stats()["allocation.all.allocated"]
        with FakeTensorMode():
            result = nn.Linear(3, 4, device=device)(torch.empty(2**40, 3, device=device))
        self.assertEqual((result.shape, result.device), ((2**40, 4), torch.device(device)))
        self.assertEqual(torch.xlite.metrics().executions, 0)
        self.assertLess(torch.xlite.memory_stats()["allocation.all.allocated"], before + 2)

    @parametrize("mode", ["real", "fake", "symbolic"])
    def test_make_fx(self, device, mode):
        def function(x):
            return doubled(x.t().tanh()).sum(0)

        graph = make_fx(function, tracing_mode=mode)(sample(2, 3).to(device))
        ops = [node.target.__name__ for node in graph.graph.nodes if node.op == "call_function"]
        self.assertEqual(ops, ["t.default", "tanh.default", "doubled.default", "sum.dim_IntList"])
        self.assertEqual(
            graph(sample(2, 3, seed=1).to(device)).cpu(), function(sample(2, 3, seed=1))
        )

    def test_export(self, device):
        exported = torch.export.export(network(device), (sample(2, 3).to(device),)).module()
        self.assertEqual(exported(sample(2, 3).to(device)).cpu(), network("cpu")(sample(2, 3)))


class TestCpuOnlyOps(TestCase):
    strict = False

    def test_they_fall_back(self, device):
        x, total = put([torch.ones(3), torch.zeros(2)], device)
        result = count_on_cpu(x, total[1:])
        self.assertTrue(result.is_xlite)
        self.assertEqual((result.tolist(), total.tolist()), ([1, 2, 3], [0, 1]))
        self.assertEqual(torch.xlite.metrics().fallbacks, {"xlite_tests.count_on_cpu.default": 1})
        with torch.xlite.strict(), self.assertRaisesRegex(NotImplementedError, "count_on_cpu"):
            count_on_cpu(x, total)


instantiate(TestCompile, globals())
instantiate(TestTransforms, globals())
instantiate(TestCpuOnlyOps, globals())
