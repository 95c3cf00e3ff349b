"""Every `torch._prims` op, and the `torch._refs` cases that python_ref_db misses."""

import functools
import itertools

import support
import torch
from support import put, sample
from torch import _prims as prims
from torch import _refs as refs
from torch._prims.context import TorchRefsMode
from torch._prims.executor import make_traced
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize
from torch.utils import _pytree as pytree

aten = torch.ops.aten

UNARY = """abs acos asin asinh atan atanh bessel_i0 bessel_i0e bessel_i1 bessel_i1e bessel_j0
    bessel_j1 cbrt ceil clone cos cosh digamma erf erf_inv erfc erfcx exp exp2 expm1 floor frexp
    isfinite lgamma log log10 log1p log2 ndtri neg reciprocal round rsqrt sign signbit sin sinh
    spherical_bessel_j0 sqrt tan tanh trunc view_of"""
BINARY = """add atan2 div eq fmax fmin fmod ge gt hypot igamma igammac le lt maximum minimum mul ne
    nextafter pow remainder sub zeta"""
INTEGER = "bitwise_and bitwise_or bitwise_xor gcd shift_left shift_right_arithmetic"
REDUCTIONS = "amax amin prod sum"
COMPLEX = "conj conj_physical imag real"


def placed(x):
    return {"dtype": x.dtype, "device": x.device, "requires_grad": False}


def whole(x):
    return (9 * x).long()


# Each takes the op and two tensors of shape (2, 3) with values between 0 and 1.
CALLS = {
    **dict.fromkeys(UNARY.split(), lambda op, x, y: op(x)),
    **dict.fromkeys(BINARY.split(), lambda op, x, y: op(x + 1, y)),
    **dict.fromkeys(INTEGER.split(), lambda op, x, y: op(whole(x), whole(y))),
    **dict.fromkeys(REDUCTIONS.split(), lambda op, x, y: op(x, [1])),
    **dict.fromkeys(COMPLEX.split(), lambda op, x, y: op(torch.complex(x, y))),
    "acosh": lambda op, x, y: op(x + 1),
    "bitwise_not": lambda op, x, y: op(whole(x)),
    "xor_sum": lambda op, x, y: op(whole(x), [1]),
    "var": lambda op, x, y: op(x, [0, 1], 2),
    "fill": lambda op, x, y: op(x, 2.5),
    "as_strided": lambda op, x, y: op(x, (2, 2), (1, 2), 1),
    "as_strided_scatter": lambda op, x, y: op(x, y[:, :2], (2, 2), (1, 2), 1),
    "broadcast_in_dim": lambda op, x, y: op(x, (2, 4, 3), (0, 2)),
    "collapse": lambda op, x, y: op(x.T, 0, 1),
    "collapse_view": lambda op, x, y: op(x, 0, 1),
    "split_dim": lambda op, x, y: op(x.flatten(), 0, 3),
    "squeeze": lambda op, x, y: op(x[:1], [0]),
    "transpose": lambda op, x, y: op(x, [1, 0]),
    "view_of_dtype": lambda op, x, y: op(x, torch.int32),
    "cat": lambda op, x, y: op([x, y], 1),
    "reshape": lambda op, x, y: op(x.T, (2, 3)),
    "rev": lambda op, x, y: op(x, [1]),
    "where": lambda op, x, y: op(x < y, x, y),
    "convert_element_type": lambda op, x, y: op(x, torch.bfloat16),
    "device_put": lambda op, x, y: op(op(x + y, torch.device("cpu")), x.device),
    "item": lambda op, x, y: op(x[0, 1]),
    "copy_to": lambda op, x, y: op(x.clone(), y),
    "copy_strided": lambda op, x, y: op(x, (1, 2)),
    "resize": lambda op, x, y: op(x.new_empty(0), (2, 3)).copy_(y),
    "iota": lambda op, x, y: op(4, start=3, step=-2, **placed(whole(x))),
    "empty": lambda op, x, y: op((2, 3), **placed(x)).copy_(y),
    "empty_strided": lambda op, x, y: op((2, 3), (1, 4), **placed(x)).copy_(y),
    "empty_permuted": lambda op, x, y: op((2, 3), (1, 0), **placed(x)).copy_(y),
    "full": lambda op, x, y: op((2, 3), 2.5, **placed(x)),
    "full_like": lambda op, x, y: op(x.T, 2.5, **placed(x)),
    "scalar_tensor": lambda op, x, y: op(2.5, dtype=x.dtype, device=x.device),
    "svd": lambda op, x, y: [part.abs() for part in op(x, full_matrices=False)],
    "fft_r2c": lambda op, x, y: op(x, dim=[1], onesided=True),
    "fft_c2c": lambda op, x, y: op(torch.complex(x, y), dim=[0, 1], forward=False),
    "fft_c2r": lambda op, x, y: op(torch.complex(x, y), dim=[1], last_dim_size=5),
}
RANDOM = {"normal", "uniform"}
WITHOUT_TENSORS = {"maximum_value", "minimum_value", "_make_token", "_sink_tokens"}
FORMATS = {
    torch.contiguous_format: [(), (0,), (1,), (2, 0, 3), (3, 1, 2)],
    torch.channels_last: [(2, 3, 4, 2), (1, 1, 1, 1), (2, 1, 3, 1), (2, 0, 1, 3), (1, 3, 0, 2)],
    torch.channels_last_3d: [(2, 3, 2, 4, 2), (1, 1, 1, 1, 1), (2, 3, 1, 0, 2), (1, 3, 2, 1, 1)],
}


def directly(function):
    return function


def executed(function):
    return lambda *args: make_traced(function)(*args, executor="aten")


def traced(function):
    def run(*args):
        with TorchRefsMode():
            graph = make_fx(lambda *args: function(*args))(*args)
        targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        assert any(getattr(target, "namespace", None) == "prims" for target in targets), targets
        return graph(*args)

    return run


in_each_way = parametrize("way", [directly, executed, traced], name_fn=lambda way: way.__name__)


class TestPrims(support.TestCase):
    def assertLaidOutAsOnCpu(self, function, device, *args):
        """The values match, and so do the strides and which argument each result is a view of."""

        def described(*args):
            results = function(*args)
            tensors = [x for x in pytree.tree_leaves(results) if torch.is_tensor(x)]
            layouts = [(x.stride(), [torch._C._is_alias_of(x, a) for a in args]) for x in tensors]
            return results, layouts

        self.assertMatchesCpu(described, device, *args)

    def test_no_prim_is_left_out(self, device):
        names = torch._C._dispatch_get_all_op_names()
        registered = {name.removeprefix("prims::") for name in names if name.startswith("prims::")}
        registered = {name for name in registered if hasattr(getattr(prims, name, 0), "impl_aten")}
        self.assertEqual(registered - {*CALLS, *RANDOM, *WITHOUT_TENSORS}, set())

    @parametrize("way", [directly, executed], name_fn=lambda way: way.__name__)
    def test_every_prim(self, device, way):
        # PyTorch has no kernel for xor_sum on any device, and cannot trace a read of a value.
        left_out = {"xor_sum"} if way is directly else {"xor_sum", "item"}

        def everything(x, y):
            return {
                name: way(functools.partial(call, getattr(torch.ops.prims, name).default))(x, y)
                for name, call in CALLS.items()
                if name not in left_out
            }

        x, y = sample(2, 2, 3, dtype=torch.float64).sigmoid().float()
        self.assertLaidOutAsOnCpu(everything, device, x, y)

    def test_random_prims(self, device):
        where = {"dtype": torch.float32, "device": torch.device(device)}
        torch.manual_seed(0)
        normal = prims.normal((10000,), mean=3.0, std=2.0, requires_grad=False, **where)
        uniform = prims._uniform_helper((10000,), low=1.0, high=4.0, stride=(1,), **where)
        self.assertEqual((normal.device, uniform.device), (where["device"],) * 2)
        normal, uniform = normal.cpu(), uniform.cpu()
        moments = [normal.mean(), normal.std(), uniform.mean(), uniform.min(), uniform.max()]
        self.assertEqual(torch.stack(moments), torch.tensor([3, 2, 2.5, 1, 4]), atol=0.1, rtol=0)

    @in_each_way
    def test_broadcast_in_dim(self, device, way):
        def broadcasts(x):
            return (
                prims.broadcast_in_dim(x, (3, 1, 2), (0, 1, 2)),
                prims.broadcast_in_dim(x, (3, 5, 2), (0, 1, 2)),
                prims.broadcast_in_dim(x, (4, 3, 0, 1, 2), (1, 2, 4)),
                prims.sum(prims.broadcast_in_dim(x, (2, 3, 5, 2), (1, 2, 3)), (0, 2)),
            )

        x = sample(3, 1, 2)
        self.assertLaidOutAsOnCpu(way(broadcasts), device, x)
        with self.assertRaises((AssertionError, RuntimeError)):  # Dims must be in order.
            way(lambda x: prims.broadcast_in_dim(x, (2, 1, 3), (2, 1, 0)))(x.to(device))

    @in_each_way
    def test_sum_and_var_with_a_correction(self, device, way):
        def reductions(x):
            variances = [prims.var(x, dims, c) for dims in ([0], [0, 1]) for c in (0, 1, 1.5)]
            return prims.sum(x, [0]), torch.sum(x), torch.var(x, 1, correction=2), *variances

        self.assertLaidOutAsOnCpu(way(reductions), device, sample(5, 4))

    @dtypes(torch.float32, torch.float64)
    def test_cbrt(self, device, dtype):
        roots = torch.tensor([-3, -0.5, 0, 0.1, 2, torch.inf], dtype=dtype)
        self.assertEqual(prims.cbrt((roots**3).to(device)).cpu(), roots)

    def test_collapse_copies_and_collapse_view_aliases(self, device):
        x = sample(2, 3, 4).to(device)
        expected = x.cpu().flatten(1)
        copy, view = prims.collapse(x, 1, 2), prims.collapse_view(x, 1, 2)
        x.add_(1)
        self.assertEqual(put((copy, view), "cpu"), (expected, expected + 1))
        self.assertEqual(prims.collapse(x.mT, 1, 2).cpu(), x.cpu().mT.flatten(1))
        with self.assertRaisesRegex(RuntimeError, "no such view exists"):
            prims.collapse_view(x.mT, 1, 2)
        for function, dims in itertools.product(
            (prims.collapse, prims.collapse_view), ((-1, 1), (0, 3), (2, 1))
        ):
            with self.assertRaises(Exception) as expected:
                function(x.cpu(), *dims)
            with self.assertRaises(type(expected.exception)) as actual:
                function(x, *dims)
            self.assertEqual(str(actual.exception), str(expected.exception))

    @in_each_way
    def test_reshape_and_view(self, device, way):
        def reshapes(x):
            views = refs.view(x, (6, 4)), refs.view(x, -1), refs.reshape(x, (2, 1, 12))
            return *views, refs.reshape(refs.transpose(x, 0, 2), (4, 6)), refs.view(x[:0], (0, 5))

        x = sample(2, 3, 4)
        self.assertLaidOutAsOnCpu(way(reshapes), device, x)
        with self.assertRaisesRegex(ValueError, "Cannot view a tensor"):
            refs.view(x.to(device).mT, -1)

    @in_each_way
    def test_varargs_forms(self, device, way):
        def spelled_out(x):
            return (
                refs.reshape(x, 3, 2),
                refs.view(x, 6, 1),
                refs.permute(x, 1, 0),
                refs.expand(x, 4, 2, 3),
                refs.repeat(x, 2, 1, 2),
                refs.ones(2, 3, device=x.device),
                refs.zeros(1, 2, device=x.device),
                x.reshape(1, 6),
                x.permute(1, 0),
            )

        self.assertLaidOutAsOnCpu(way(spelled_out), device, sample(2, 3))

    def test_unbind_of_an_empty_dim(self, device):
        x = torch.empty(3, 0, 4, device=device)
        self.assertEqual(refs.unbind(x, 1), ())
        self.assertEqual([(y.shape, y.device) for y in refs.unbind(x, 0)], [((0, 4), x.device)] * 3)

    @parametrize("name", ["linspace", "logspace"])
    def test_complex_ranges(self, device, name):
        ends = [(2j, 2 + 3j), (-1, 1j), (1 - 1j, 0.5)]
        arguments = [(start, end, steps) for start, end in ends for steps in (0, 1, 5)]
        for module in (refs, torch):
            actual = [getattr(module, name)(*each, device=device) for each in arguments]
            self.assertEqual(
                put(actual, "cpu"), [getattr(torch, name)(*each) for each in arguments]
            )

    @parametrize("memory_format", FORMATS, name_fn=lambda f: str(f).removeprefix("torch."))
    def test_strides_in_a_memory_format(self, device, memory_format):
        def layouts(module, x):
            contiguous = refs.contiguous if module is refs else torch.Tensor.contiguous
            formatted = module.clone(x, memory_format=memory_format)
            return (
                module.empty(x.shape, device=x.device, memory_format=memory_format).stride(),
                formatted,
                module.clone(formatted),
                contiguous(x, memory_format=memory_format),
                contiguous(formatted),
                module.constant_pad_nd(formatted, [1, 0] * x.ndim, 2.0),
                module.constant_pad_nd(formatted, [0, 2] * min(x.ndim, 1)),
            )

        self.assertLaidOutAsOnCpu(
            lambda *tensors: [layouts(module, x) for module in (refs, torch) for x in tensors],
            device,
            *(sample(*shape) for shape in FORMATS[memory_format]),
        )

    def test_an_aten_overload_traces_to_prims(self, device):
        self.assertMatchesCpu(traced(lambda x: aten.sigmoid.default(x) * x), device, sample(3))


support.instantiate(TestPrims, globals())
