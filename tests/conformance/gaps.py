"""Every test that is known to fail, with its cause. A test fails if its gap has closed."""

import os
from typing import NamedTuple


class Gap(NamedTuple):
    entries: str
    """Full names of entries, apart by spaces."""
    tests: str
    """Names of tests, without `test_`."""
    dtypes: str
    """Names of dtypes, or nothing for all."""
    reason: str
    one_sample: bool = False
    """Whether it shows only in a run of all samples."""
    everywhere: bool = True
    """Whether it shows on every processor."""


GAPS: list[Gap] = [
    Gap(
        "special.zeta",
        "reference_inputs special_values",
        "float32 float64",
        "For x = 1e20 and q > 1 the sum is 0, as xlite gives. The CPU gives NaN.",
    ),
    Gap(
        "fft.ihfft2 fft.ihfftn",
        "out",
        "",
        "Over one dimension, PyTorch's own composite never writes `out`, on the CPU either.",
    ),
    Gap(
        "pow __rpow__ float_power",
        "reference_inputs special_values",
        "complex64 complex128",
        "The result's angle is near 1e20, so the last bit of a logarithm decides its direction.",
    ),
    Gap(
        "square",
        "reference_inputs",
        "complex64",
        "A product overflows. For a tensor with gaps the CPU fuses it with an addition, and has an "
        "infinity. For a contiguous one it has NaN, as xlite has for both.",
    ),
    Gap(
        "nn.functional.silu.complex",
        "reference_inputs",
        "complex64",
        "Next to a pole, two of a million elements are 4e-6 from the CPU's, relatively.",
    ),
    Gap(
        "cov linalg.svd svd nn.Transformer",
        "values module",
        "float32",
        "In one ill-conditioned sample each, a gradient is up to 7e-5 from the CPU's, which "
        "happens to be over four times as exact.",
        one_sample=True,
        everywhere=False,
    ),
]


def find_gap(entry, test, dtype):
    for gap in GAPS:
        if gap.one_sample and os.environ.get("CONFORMANCE_SAMPLES") != "all":
            continue
        in_dtypes = not gap.dtypes or str(dtype).removeprefix("torch.") in gap.dtypes.split()
        if entry in gap.entries.split() and test in gap.tests.split() and in_dtypes:
            return gap
    return None
