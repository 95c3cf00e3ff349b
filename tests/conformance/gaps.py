"""Every op_db test that is known to fail, with its cause. A test fails if its gap has closed."""

from typing import NamedTuple


class Gap(NamedTuple):
    entries: str
    """Full names of OpInfo entries, apart by spaces."""
    tests: str
    """Names of tests in test_ops.py, without `test_`."""
    dtypes: str
    """Names of dtypes, or nothing for all."""
    reason: str


GAPS: list[Gap] = [
    Gap(
        "special.zeta",
        "reference_inputs special_values",
        "float32 float64",
        "For x = 1e20 and q > 1 the sum is 0, as xlite gives. The CPU gives NaN.",
    ),
    Gap(
        "fft.ihfftn",
        "out",
        "",
        "Over one dimension, PyTorch's own composite never writes `out`, on the CPU either.",
    ),
]


def find_gap(entry, test, dtype):
    for gap in GAPS:
        in_dtypes = not gap.dtypes or str(dtype).removeprefix("torch.") in gap.dtypes.split()
        if entry in gap.entries.split() and test in gap.tests.split() and in_dtypes:
            return gap
    return None
