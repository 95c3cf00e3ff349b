"""Type promotion, and the arithmetic in which JAX or XLA would silently differ from PyTorch."""

import itertools
from math import inf, nan

import support
import torch
from torch.testing._internal.common_utils import parametrize

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def of(*values, dtype=None):
    return torch.tensor(values, dtype=dtype)


# Each must give the CPU's bits.
EXACT = {
    "integers_give_the_default_dtype": (
        lambda x, y: (x * 1.5, y / y.flip(0), y.sqrt()),
        of(1, 3, dtype=torch.int32),
        of(4, 9),
    ),
    "the_lowest_integer_has_divisors": (
        lambda *xs: tuple(f(x, x[1:, None]) for x in xs for f in (torch.gcd, torch.lcm)),
        of(-128, -6, 0, 100, dtype=torch.int8),
        of(-(2**15), -1113, 0, 10702, dtype=torch.int16),
        of(-(2**63), -6, 0, 100),
    ),
    "an_in_place_op_reads_self_before_it_grows_it": (
        lambda x, a: x.addbmm_(a, a),
        torch.tensor(5.0),
        torch.ones(2, 3, 3),
    ),
    "small_integers_add_up_in_int64": (
        lambda x, y: (x.sum(), y.cumsum(0), y.prod()),
        of(200, 200, dtype=torch.uint8),
        of(100, 100, dtype=torch.int8),
    ),
    "number_is_not_rounded_to_half": (lambda x: x * 1e5, of(0.001, dtype=torch.float16)),
    "wide_integers": (
        lambda x: (x.abs(), x + 2**35, x // 7, x % -7, x.sum()),
        of(-(2**25) - 1, 2**40 + 3, -(2**60) - 9),
    ),
    "integer_power": (torch.pow, of(3, 2, -1, 1, 2, 0), of(70, 64, -3, -2, -1, 0)),
    "float_to_integer": (
        lambda x, y: (x.int(), x.long(), y.to(torch.uint8), y.to(torch.int8)),
        of(nan, inf, 3e9, -2.7),
        of(-1.0, 300.0),
    ),
    "float8_out_of_range": (
        lambda x: tuple(x.to(to).float() for to in (torch.float8_e4m3fn, torch.float8_e5m2)),
        of(470, -1e6, inf, nan, 3e-3),
    ),
    "long_shifts": (
        lambda x, y: (x << y, x >> y),
        of([5], [-5], dtype=torch.int32),
        of(31, 32, 33, -1, dtype=torch.int32),
    ),
    "signs_of_zero": (
        lambda x: (x.sign(), x + 0, x[:1].sum(), x.relu(), x.clamp(0, 1), -x, x.abs()),
        of(-0.0, 0.0, nan),
    ),
    "halves_round_to_even": (torch.round, of(0.5, 2.5, -0.5, 1.5)),
    "root_of_minus_infinity": (lambda x: x**0.5, of(-inf, 4.0)),
    "division_by_a_number": (lambda x: (x / 41, x / 3), torch.arange(1000.0)),
    "nan_times_a_mask": (lambda x, mask: (x * mask.float(), x * mask), of(nan), of(False)),
    "constants_keep_their_order": (
        lambda x: ((x.new_ones(1) + 1e8) - 1e8, x * 1e30 * 1e-30),
        of(1e30),
    ),
    "overflow_is_not_simplified_away": (
        lambda x, y: (x.exp().log(), (y * y).sqrt(), y / y / y),
        of(100.0),
        of(1e30),
    ),
    "identities_keep_nans": (lambda x: (x * 0, x - x, x / x), of(nan, inf, 0.0)),
    "narrowing_rounds": (
        lambda x, y: ((x + 1).float(), y.half().float(), y.bfloat16().float()),
        of(4096, dtype=torch.bfloat16),
        of(1.0001, 70000.0),
    ),
    "floor_and_remainder": (
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")),
        of([7.0], [-7.0], [1.0], [inf]),
        of(2.0, -2.0, 0.0, inf, 0.1),
    ),
}


def with_signs(function):
    """Comparisons take -0 for 0, so this adds the signs."""

    def signed(*args):
        results = function(*args)
        results = results if isinstance(results, tuple) else [results]
        return results, [x.signbit() & ~x.isnan() for x in results]

    return signed


class TestArithmetic(support.TestCase):
    @parametrize("case", EXACT)
    def test_same_bits(self, device, case):
        function, *args = EXACT[case]
        self.assertMatchesCpu(with_signs(function), device, *args, rtol=0, atol=0)

    def test_integer_division_by_zero_raises(self, device):
        x, zero = torch.tensor([[7, 7], [1, 0]], device=device)
        for function in (torch.floor_divide, torch.fmod, torch.remainder):
            with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
                function(x, zero).cpu()
        with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
            x.div(zero, rounding_mode="trunc").cpu()

    def test_integer_division_of_constants_by_zero_raises(self, device):
        for function in (torch.floor_divide, torch.fmod, torch.remainder):
            zero = torch.zeros((), dtype=torch.int64, device=device)
            with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
                function(zero, zero).cpu()

    def test_arctangent_of_a_long_vector(self, device):
        x = support.sample(400) * 5
        self.assertMatchesCpu(lambda x: (x.atan(), x.double().atan()), device, x)

    def test_a_conjugate_in_place(self, device):
        self.assertMatchesCpu(torch.Tensor.conj_physical_, device, torch.tensor([1 + 2j, 3 - 1j]))

    def test_denormals_are_moved_sorted_and_computed_with(self, device):
        host = of(2e-40, 0, 1e-40)
        x = host.to(device)
        self.assertEqual(x.flip(0).sort()[0].tolist(), host.sort()[0].tolist(), rtol=0, atol=0)
        self.assertEqual((x * 2).tolist(), (host * 2).tolist(), rtol=0, atol=0)
        self.assertMatchesCpu(lambda x: x * 2, device, of(1e-7).half(), rtol=0, atol=0)


class TestPromotion(support.TestCase):
    def test_pairs_of_dtypes(self, device):
        def combine(*vectors):
            return [x + y for x, y in itertools.combinations(vectors, 2)]

        self.assertMatchesCpu(combine, device, *(of(100, 0, 3).to(dtype) for dtype in DTYPES))

    def test_numbers_and_0d_tensors_count_only_for_their_kind(self, device):
        def combine(integer, real, *vectors):
            return [x * y for x in vectors for y in (True, 3, 0.5, integer, real, real.cpu())]

        vectors = (of(100, 0, 3).to(dtype) for dtype in DTYPES[:2] + DTYPES[5:8])
        wide = torch.tensor(3), torch.tensor(0.25, dtype=torch.float64)
        self.assertMatchesCpu(combine, device, *wide, *vectors)

    def test_comparisons_use_the_common_dtype(self, device):
        def compare(small, wide, real):
            return small < wide, small == 300, wide == real, real == 0.1, wide > 0.5

        small, wide = of(44, 255, dtype=torch.uint8), of(-1, 2**24 + 1)
        self.assertMatchesCpu(compare, device, small, wide, of(0.1, 2**24))

    def test_other_ops_promote_too(self, device):
        def mix(x, y):
            return (
                torch.cat([x, y]),
                torch.where(x > 1, x, y),
                torch.where(x > 1, x, 0.5),
                x.clamp(min=1.5),
                torch.maximum(x, y),
                torch.bucketize(y, x),
                2.5**x,
                x.float().add_(y.double()),
                torch.add(x, x, out=torch.empty_like(y)),
            )

        self.assertMatchesCpu(mix, device, of(1, 2, 3), of(2.5, 0.5, 4).half())

    def test_default_dtype_is_followed(self, device):
        self.addCleanup(torch.set_default_dtype, torch.float32)
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            self.assertMatchesCpu(lambda x: (x / 3, x * 0.1), device, of(1, 2), rtol=0, atol=0)

    def test_writing_to_a_lower_kind_raises_at_the_call(self, device):
        x = torch.ones(2, dtype=torch.int32, device=device)
        for write in (lambda: x.add_(0.5), lambda: x.div_(2), lambda: torch.sin(x, out=x)):
            with self.assertRaisesRegex(RuntimeError, "can't be cast to the desired output type"):
                write()


support.instantiate(TestArithmetic, globals())
support.instantiate(TestPromotion, globals())
