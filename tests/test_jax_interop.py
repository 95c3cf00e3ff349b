"""to_jax, from_jax, call_jax and DLPack."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from support import TestCase, instantiate, put, run_python, sample
from torch.testing._internal.common_device_type import dtypes
from torch.xlite import call_jax, from_jax, to_jax


class TestExchange(TestCase):
    @dtypes(torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.bool)
    def test_round_trip_shares_one_buffer(self, device, dtype):
        host = (sample(2, 3) * 2**40).to(dtype)
        x = host.to(device)
        array = to_jax(x)
        back = from_jax(array)
        self.assertEqual(back.cpu(), host, rtol=0, atol=0)
        pointers = {to_jax(each).unsafe_buffer_pointer() for each in (x, back)}
        self.assertEqual(pointers, {array.unsafe_buffer_pointer()})

    def test_views_and_pending_ops(self, device):
        def views(x):
            x = x * 2
            return x.t(), x.view(-1)[3:9].view(2, 3), x[1].expand(2, 4), x[:0], x.conj(), x[2, 1]

        host = sample(3, 4, dtype=torch.complex64)
        for view, expected in zip(views(host.to(device)), views(host)):
            np.testing.assert_array_equal(to_jax(view), expected.numpy(force=True), strict=True)

    def test_writes_to_the_tensor_leave_the_array_alone(self, device):
        made, given = torch.ones(64).to(device) + 0, jnp.ones(64)
        taken, wrapped = to_jax(made), from_jax(given)
        for tensor in (made, wrapped):
            tensor.add_(1)
            self.assertEqual(tensor.sum().item(), 128)
        self.assertEqual([float(taken.sum()), float(given.sum())], [64, 64])

    def test_arrays_keep_their_device(self, device):
        tensor = from_jax(jax.device_put(np.arange(3.0), jax.local_devices()[1]))
        self.assertEqual(tensor.device, torch.device("xlite:1"))
        self.assertEqual(to_jax(tensor + 1).device, jax.local_devices()[1])

    def test_a_sharded_array_is_gathered(self, device):
        mesh = jax.sharding.Mesh(jax.local_devices(), "rows")
        spread = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("rows")))
        self.assertEqual((from_jax(spread) + 1).tolist(), [1, 2, 3, 4])

    def test_a_lost_value_raises(self, device):
        quotient = torch.ones(2, dtype=torch.int64).to(device) // torch.arange(2).to(device)
        for _ in range(2):
            with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
                to_jax(quotient)

    def test_bad_arguments(self, device):
        with self.assertRaisesRegex(ValueError, "takes xlite tensors, but got one on cpu"):
            to_jax(sample(2))
        with self.assertRaisesRegex(TypeError, "takes a concrete JAX array, but got ndarray"):
            from_jax(np.ones(2))
        with self.assertRaisesRegex(TypeError, "no counterpart of JAX's dtype key"):
            from_jax(jax.random.key(0))


def gate(x, y):
    return jnp.tanh(x) * y


def torch_gate(x, y):
    return call_jax(gate, x, y) if x.is_xlite else x.tanh() * y


class TestCallJax(TestCase):
    def test_it_fuses_and_compiles_once(self, device):
        data = sample(4, 5)
        moved = data.to(device)
        for row in range(4):
            result = call_jax(gate, moved[row] + 1, moved[row]) * 2
            self.assertEqual(result.cpu(), torch_gate(data[row] + 1, data[row]) * 2)
        self.assertEqual(torch.xlite.metrics().executions, 4)
        self.assertEqual(torch.xlite.metrics().compiles, 1)

    @dtypes(torch.float32, torch.float64, torch.complex64)
    def test_first_and_second_gradients(self, device, dtype):
        def run(x, y, seed):
            slopes = torch.autograd.grad(torch_gate(x.t(), y), (x, y), seed, create_graph=True)
            return *slopes, *torch.autograd.grad(slopes[0], (x, y), seed)

        x, y, seed = (sample(3, 3, seed=seed, dtype=dtype) / 2 for seed in range(3))
        self.assertMatchesCpu(run, device, x.requires_grad_(), y.requires_grad_(), seed)

    def test_function_transforms(self, device):
        def run(x, y):
            slopes = torch.func.vmap(torch.func.grad(torch_gate), (0, None))(x, y[0])
            return slopes, torch.func.jvp(torch_gate, (x, y), (y, x))

        self.assertMatchesCpu(run, device, sample(3), sample(3, seed=1))

    def test_nested_arguments_constants_and_integers(self, device):
        def pick(data, *, scale):
            return {"picked": data["table"][data["rows"]] * scale, "best": data["table"].argmax()}

        table, rows = put([torch.arange(3.0).requires_grad_(), torch.tensor([2, 2, 0])], device)
        for scale in (2, 3):
            result = call_jax(pick, {"table": table, "rows": rows}, scale=scale)
            self.assertEqual(result["picked"].tolist(), [2 * scale, 2 * scale, 0])
        result["picked"].sum().backward()
        self.assertEqual((result["best"].item(), table.grad.tolist()), (2, [3, 0, 6]))

    def test_custom_gradients_and_loops(self, device):
        @jax.custom_vjp
        def reverse(x):
            return x

        reverse.defvjp(lambda x: (x, None), lambda _, grad: (-grad,))

        def sums(x):
            return jax.lax.scan(lambda total, item: (total + item,) * 2, 0.0, reverse(x))[1]

        x = torch.ones(3).to(device).requires_grad_()
        result = call_jax(sums, x)
        result.sum().backward()
        self.assertEqual((result.tolist(), x.grad.tolist()), ([1, 2, 3], [-3, -2, -1]))

    def test_dtypes_are_those_of_plain_jax_unless_that_would_narrow(self, device):
        def shift(x):
            return x + jnp.arange(2) + jax.random.randint(jax.random.key(0), (), 0, 100)

        narrow = call_jax(shift, torch.tensor([1, 2], dtype=torch.int32).to(device))
        np.testing.assert_array_equal(narrow.cpu(), shift(jnp.array([1, 2])), strict=True)
        self.assertEqual(call_jax(jnp.negative, torch.tensor(2**40).to(device)).item(), -(2**40))

    def test_a_closure_is_read_at_the_call(self, device):
        x, factor = torch.ones(1).to(device), [2.0]
        results = []
        for _ in range(2):
            results.append(call_jax(lambda x: x * factor[0], x))
            factor[0] += 1
        self.assertEqual([result.item() for result in results], [2, 3])

    def test_errors_come_at_the_call(self, device):
        x = torch.ones(2).to(device)
        with self.assertRaisesRegex(TypeError, "incompatible shapes"):
            call_jax(gate, x, torch.ones(3).to(device))
        with self.assertRaisesRegex(ValueError, "takes xlite tensors, but got one on cpu"):
            call_jax(gate, x, torch.ones(2))
        with self.assertRaisesRegex(RuntimeError, "on xlite:0 and xlite:1"):
            call_jax(gate, x, torch.ones(2).to("xlite:1"))
        with self.assertRaisesRegex(TypeError, "hashable constants, but got ndarray"):
            call_jax(gate, x, np.ones(2))
        with self.assertRaisesRegex(ValueError, "has side effects"):
            call_jax(lambda x: jax.debug.print("{}", x), x)

    def test_host_callbacks(self, device):
        def on_host(x):
            return jax.pure_callback(np.negative, x, x)

        self.assertEqual(call_jax(on_host, torch.ones(2).to(device)).tolist(), [-1, -1])


class TestCallJaxOpByOp(TestCase):
    strict = False

    def test_shapes_that_never_settle(self, device):
        for size in range(1, 6):
            x = sample(size)
            self.assertMatchesCpu(lambda x: torch_gate(x - 1, x).neg(), device, x)
        self.assertGreater(torch.xlite.metrics().interpreted, 0)


class TestDLPack(TestCase):
    def test_no_address_is_given_out(self, device):
        x = sample(3).to(device)
        public = torch.from_dlpack, np.from_dlpack, torch.to_dlpack, torch.Tensor.__dlpack__
        for export in (*public, torch._C._to_dlpack, torch._C._to_dlpack_versioned):
            with self.assertRaisesRegex(BufferError, "torch.xlite.to_jax"):
                export(x)
        with self.assertRaisesRegex(BufferError, "no memory to share"):
            np.from_dlpack(x, device="cpu", copy=False)
        with self.assertRaisesRegex(TypeError, "unsupported device"):
            jnp.from_dlpack(x)

    def test_asking_for_the_cpu_gives_the_values(self, device):
        x = (sample(3, 2).to(device) * 2).t()
        self.assertEqual(np.from_dlpack(x, device="cpu"), sample(3, 2).t().numpy() * 2)

    def test_cpu_tensors_still_share(self, device):
        x = torch.zeros(2)
        torch.from_dlpack(x).add_(1)
        torch.from_dlpack(torch.to_dlpack(x)).add_(1)
        self.assertEqual(x.tolist(), [2, 2])


def test_the_example():
    assert run_python(Path(__file__).parents[1] / "examples" / "with_jax.py") == "friction 0.300\n"


instantiate(TestExchange, globals())
instantiate(TestCallJax, globals())
instantiate(TestCallJaxOpByOp, globals())
instantiate(TestDLPack, globals())
