"""The accuracy and the edge cases of elementary and special functions."""

import functools
import itertools
import math

import scipy.special
import support
import torch
from support import sample
from torch import special
from torch.testing._internal.common_device_type import dtypes

INF, NAN = math.inf, math.nan
MAGNITUDES = [0.0, 1e-20, 0.5, 1, 2, 3.5, 8, 30, 89, 1e20, INF]
EDGES = [*MAGNITUDES, *(-x for x in MAGNITUDES), NAN]

REAL = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid sin cos tan asin acos atan"
REAL += " sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma"
COMPLEX = "exp log log2 sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh asinh atanh"


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


def spread(dtype=torch.float32):
    """A thousand points at each of four scales."""
    return (sample(4, 1000, dtype=dtype) * torch.tensor([[0.01], [0.5], [3], [20]])).flatten()


def pairs(first, second, dtype=torch.float64):
    return torch.tensor(list(itertools.product(first, second)), dtype=dtype).unbind(1)


class TestSpecial(support.TestCase):
    def assertWithin(self, rtol, functions, device, *args, references=None, atol=None):
        """Each function is this close to its reference, or else to the CPU in double precision."""
        there = [x.to(device) for x in args]
        wide = [x.to(torch.promote_types(x.dtype, torch.float64)) for x in args]
        for name, actual in {name: f(*there) for name, f in functions.items()}.items():
            actual = actual.cpu()
            expected = (references or functions)[name](*wide).to(actual.dtype)
            torch.testing.assert_close(
                actual,
                expected,
                rtol=rtol,
                atol=atol or torch.finfo(actual.dtype).tiny,  # XLA flushes denormals.
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
            )

    def test_float32_is_within_four_epsilons(self, device):
        functions = named(REAL) | named("erfcx ndtri log_ndtr", special)
        x = torch.cat([spread(), torch.tensor(EDGES)])
        self.assertWithin(4 * 2**-23, functions, device, x)

    def test_float64(self, device):
        x = torch.cat([spread(torch.float64), torch.tensor([26.6, -37.6, *EDGES])])
        functions = named(REAL) | named("erfcx ndtri log_ndtr i0e i1e", special)
        self.assertWithin(1e-11, functions, device, x)

    @dtypes(torch.float32, torch.float64)
    def test_powers_of_the_base_are_exact(self, device, dtype):
        k = torch.arange(-126, 128, dtype=dtype)
        twos = torch.tensor([2.0**i for i in range(-126, 128)], dtype=dtype)
        tens = torch.tensor([float(f"1e{i}") for i in range(-37, 39)], dtype=dtype)
        actual = k.to(device).exp2(), twos.to(device).log2(), tens.to(device).log10()
        expected = twos, k, torch.arange(-37, 39, dtype=dtype)
        self.assertEqual(support.put(actual, "cpu"), expected, atol=0, rtol=0)

    def test_values_that_xla_misses(self, device):
        x = torch.tensor([1.0, 2.0, 8.0, -INF], device=device)
        self.assertEqual(x.lgamma().tolist()[:2], [0, 0], atol=0, rtol=0)
        self.assertEqual(x.tanh().tolist()[2], 1 - 2**-22, atol=0, rtol=0)
        self.assertTrue(math.isnan((x**0.5).tolist()[3]))

    def test_complex_functions_near_zero_and_on_both_sides_of_each_cut(self, device):
        parts = [0.0, -0.0, 1e-4, 0.5, -0.5, 2.5, -2.5, 80]
        z = torch.cat([torch.complex(*pairs(parts, parts, torch.float32)), spread(torch.cfloat)])
        z = z[z != 0]
        self.assertWithin(8 * 2**-23, named(f"{COMPLEX} acosh"), device, z)

    def test_complex_functions_of_infinities_and_nans(self, device):
        parts = [0.0, -0.0, 1, -2.5, INF, -INF, NAN]
        functions = {
            name: lambda z, f=f: torch.view_as_real(f(z)) for name, f in named(COMPLEX).items()
        }
        self.assertWithin(1e-14, functions, device, torch.complex(*pairs(parts, parts)))

    def test_complex_logaddexp_of_infinities_and_nans(self, device):
        z = torch.complex(*pairs([1, INF, -INF, NAN], [0.5, INF, NAN]))
        functions = {"logaddexp": lambda z: torch.view_as_real(torch.logaddexp(z[:, None], z))}
        self.assertWithin(1e-14, functions, device, z)

    def test_polygamma_and_zeta_left_of_zero(self, device):
        x = torch.tensor([-200.25, -30.75, -3, -0.3, 0, 0.3, 7, 1e4], dtype=torch.float64)
        functions = {n: functools.partial(torch.polygamma, n) for n in (0, 2, 3, 6)}
        self.assertWithin(1e-10, functions, device, x)
        values = pairs([0.5, 1, 1.5, 2, 5, 89], [-40.25, -2, -1e-20, 0, 0.5, 3, 1e20])
        self.assertWithin(1e-12, named("zeta", special), device, *values)

    def test_incomplete_gamma_ends_and_is_right_for_huge_arguments(self, device):
        a, deviations = pairs([50, 9e4, 1.1e5, 1e8], [-4, -1, 0, 0.3, 5])
        edges = pairs(*[[-1, 0, 1, 1e20, INF]] * 2)
        functions = named("igamma igammac")
        references = {"igamma": scipy.special.gammainc, "igammac": scipy.special.gammaincc}
        x = a + deviations * a.sqrt()
        self.assertWithin(1e-8, functions, device, a, x, references=references)
        self.assertWithin(1e-9, functions, device, *edges)

    def test_bessel_and_airy_functions_agree_with_scipy(self, device):
        references = {"airy_ai": lambda x: scipy.special.airy(x)[0]}
        for order in "01":
            for ours, theirs in {
                "bessel_j": "j{}",
                "bessel_y": "y{}",
                "modified_bessel_k": "k{}",
                "scaled_modified_bessel_k": "k{}e",
            }.items():
                references[ours + order] = getattr(scipy.special, theirs.format(order))
        x = torch.cat([spread(torch.float64), torch.tensor([0, 1e-30, 2, 4, 5, -4, -5, NAN])])
        functions = named(" ".join(references), special)
        self.assertWithin(1e-12, functions, device, x, references=references, atol=1e-12)

    def test_polynomials_of_high_negative_and_huge_degree(self, device):
        names = [name for name in dir(special) if "polynomial" in name]
        values = pairs([-1.5, -1, -0.9, 0, 0.3, 1, 1.2], [-1, 0, 1, 2, 9, 40.5])
        self.assertWithin(1e-11, named(" ".join(names), special), device, *values, atol=1e-12)
        values = pairs([-1, 1, 3, NAN], [1e15])
        functions = named("chebyshev_polynomial_u legendre_polynomial_p", special)
        self.assertWithin(1e-11, functions, device, *values)


support.instantiate(TestSpecial, globals())
