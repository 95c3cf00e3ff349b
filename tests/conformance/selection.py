"""Which entries, dtypes and samples of a database a run covers.

By default that is a slice, the same in every run. Two variables widen it:

- `CONFORMANCE_SAMPLES`: `all`, or how many to take of each entry's.
- `CONFORMANCE_DTYPES`: `all`, or names such as `float32,int64`.

`CONFORMANCE_ONE_IN=8` thins the slice to an eighth of its entries.

With one of the first two, or with `-k`, every kind of test runs for every entry. `-k` also gives
`test_values` all samples.
"""

import os
import random
import re

import pytest
import torch
from conformance.gaps import find_gap
from torch.testing._internal.common_device_type import ops

SAMPLES = os.environ.get("CONFORMANCE_SAMPLES")
DTYPES = os.environ.get("CONFORMANCE_DTYPES")
ONE_IN = int(os.environ.get("CONFORMANCE_ONE_IN", "1"))
keyword = ""
"""The `-k` expression, which conftest.py fills in."""
matrix = []
"""The kind and dtype of every test that `entries` would make in the widest run."""


def is_slice():
    return not (SAMPLES or DTYPES or keyword)


def describe():
    """This run's choice of tests and samples, in words."""
    given = {"CONFORMANCE_DTYPES=": DTYPES, "CONFORMANCE_SAMPLES=": SAMPLES, "-k ": keyword}
    settings = " ".join(name + value for name, value in given.items() if value)
    return "the default slice" if is_slice() else f"`{settings}`"


def some(samples, count, *seed):
    """The samples to run, with their positions. The slice has `count` of them."""
    numbered = list(enumerate(samples))
    if SAMPLES == "all" or count is None:
        return numbered
    count = min(int(SAMPLES or count), len(numbered))
    return sorted(_seeded(*seed).sample(numbered, count), key=lambda pair: pair[0])


def float_dtypes():
    """The dtypes in which modules and optimizers run."""
    names = (DTYPES or "float32").split(",")
    return [d for d in (torch.float32, torch.float64) if DTYPES == "all" or name_of(d) in names]


class entries(ops):
    """`@ops` for the dtypes that this run covers, with the known gaps expected to fail.

    A test runs in the first of `dtypes` that an entry supports. In the slice, it runs for one entry
    in `one_in`. With `other_dtypes`, it also applies to all other dtypes, and the slice has one.
    """

    def __init__(self, database, dtypes, one_in=1, other_dtypes=False):
        super().__init__(database)
        self.preferred, self.one_in, self.other_dtypes = dtypes, one_in, other_dtypes

    def _parametrize_test(self, test, generic_cls, device_cls):
        kind = test.__name__.removeprefix("test_")
        place = f"{generic_cls.__name__}PRIVATEUSE1 {test.__code__.co_filename} {test.__name__}"
        for op in self.op_list:
            dtypes = self._dtypes(op, kind)
            dtypes = [d for d in dtypes if _may_match(f"{place}_{op.formatted_name}_xlite_{d}")]
            cases = ops([op], dtypes=dtypes)._parametrize_test(test, generic_cls, device_cls)
            for function, name, arguments, decorators in cases:
                if gap := find_gap(op.full_name, kind, arguments["dtype"]):
                    function = pytest.mark.xfail(reason=gap.reason, strict=gap.everywhere)(function)
                yield function, name, arguments, decorators

    def _dtypes(self, op, kind):
        supported = sorted(op.supported_dtypes("cpu"), key=str)
        first = [dtype for dtype in self.preferred if dtype in supported][:1]
        allowed = supported if self.other_dtypes else first
        matrix.extend({"kind": kind, "dtype": name_of(dtype)} for dtype in allowed)
        if DTYPES:
            return [d for d in allowed if DTYPES == "all" or name_of(d) in DTYPES.split(",")]
        choice = _seeded(op.full_name, kind)
        if is_slice() and choice.randrange(self.one_in * ONE_IN):
            return []
        others = [dtype for dtype in supported if dtype not in first] if self.other_dtypes else []
        return first + choice.sample(others, min(len(others), 1))


def name_of(dtype: torch.dtype):
    return str(dtype).removeprefix("torch.")


def _seeded(*seed):
    return random.Random(repr(seed))


def _may_match(name):
    """False only if `-k` is sure to leave the test out, which saves making it."""
    words = set(re.findall(r"[^\s()]+", keyword.lower())) - {"and", "or"}
    name = name.lower().replace("xlite_torch.", "xlite_")
    return not words or "not" in words or any(word in name for word in words)
