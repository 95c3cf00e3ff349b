"""Writes docs/coverage.md from the log of a run: `python -m conformance.report LOG PAGE`."""

import re
import sys
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

import torch_xlite  # noqa: F401  PyTorch looks for devices as its test machinery is imported.

# isort: split
from conformance import log, oracle, selection, test_ops  # noqa: F401  Fills in the matrix.
from conformance.gaps import GAPS

KINDS = {
    "values": "Results and gradients; dtype, shape, strides and aliasing; inputs afterwards",
    "noncontiguous": "The same, from inputs with gaps between their elements",
    "math_bits": "The same, from conjugate or negative views",
    "in_place": "The in-place form",
    "out": "`out=`, into strided tensors and into empty ones",
    "reference_inputs": "Results for `reference_inputs`: more shapes, strides and mixed dtypes",
    "special_values": "Elementwise results for small, large and infinite values, and NaN",
    "double_backward": "Second derivatives in float64",
    "gradcheck": "`gradcheck` in float64, in fast mode",
    "errors": "Type and text of the exception for each of `error_inputs`",
}

DATABASES = {
    "test_modules.py": "`module_db`, in training and in evaluation",
    "test_optimizers.py": "`optim_db`: plain, foreach and fused",
    "test_foreach.py": "The foreach databases",
    "test_refs.py": "`python_ref_db`, directly and through the prims",
}

PAGE = """\
# Coverage

How xlite does on `op_db` and the other samples with which PyTorch tests itself. This page is
generated from the log of runs on one revision of the source, with torch {torch} and jax {jax} on
XLA's CPU platform. What ran:

{runs}

Every test runs under `torch.xlite.strict()`, so an op that would use a CPU kernel fails. A test is
one entry in one dtype, and passes if all of the samples that it ran do. The tables count the tests
that ran against all that exist, and their samples against all that those tests have. Nothing is
claimed of the rest.

## By kind of test

{kinds}

## Results and gradients by dtype

{dtypes}

## Other databases

{databases}

## Known gaps

The tests expect these to fail, and fail themselves when one no longer does, unless it depends on
the processor. The list is whole, also where the runs above did not reach an entry.

{gaps}

{failures}

## What counts as right

- A result is right if it is within the default tolerance of `torch.testing.assert_close` of the
  CPU's. Failing that, each element must be within the tolerance that the entry itself declares for
  the CPU or for every device, or at most four times as far from the CPU's double-precision result
  as the CPU's own is. That distance is taken per element for elementwise ops and per tensor for
  others, and includes half an ulp.
- Where PyTorch leaves a result open, what is fixed is compared: the product of the factors of
  `svd`, `eig` and `eigh`, the layout of `empty`, and for `topk`, `kthvalue`, `mode` and unstable
  sorts the values at the indices and the sum of the gradients of equal elements.
- Strides must be the CPU's, except that a new tensor has no gaps between its elements.
- A sample that draws random numbers must have the CPU's layout, and repeat under the same seed. It
  runs with {draws} fixed seeds on each device, and the quantiles must agree to within chance: those
  of results and gradients, of the steps between neighbouring elements, and of the difference
  between a result and a gradient of its shape. That finds gross faults.
  `tests/test_random_distributions.py` takes far more draws.
- A sample that the CPU refuses must raise the same type of exception on xlite. A failure to lower
  or run an op, or a refusal by `strict()`, does not count as that. If the CPU only lacks a kernel
  for the dtype, xlite may accept the sample, and its result is not compared. A test with only
  refused samples is not counted.
- Entries that need a sparse tensor or CUDA, or that PyTorch marks as slow, do not run.
  xlite refuses sparse, nested and quantized tensors.

## Running it

`make test` runs a seeded slice, with every entry in it. `make conformance` runs everything and
takes hours. It goes on where it stopped and retries what failed, but starts again after any change
to the package, to these tests, or to the version of Python, torch, JAX or NumPy. It then writes
this page. Two variables narrow it, and with both empty it runs the slice:

```sh
make conformance CONFORMANCE_DTYPES=float32,int64 CONFORMANCE_SAMPLES=8
make conformance CONFORMANCE_DTYPES= CONFORMANCE_SAMPLES=
```
"""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


TALLY = ["Tests run", "Pass", "Known gaps", "Samples run"]


def tally(records, **alike):
    possible = sum(alike.items() <= test.items() for test in selection.matrix)
    outcomes = Counter(record["outcome"] for record in records)
    chosen, total = (sum(record[key] for record in records) for key in ("chosen", "samples"))
    passed = f"{outcomes['passed']:,} ({1000 * outcomes['passed'] // len(records) / 10}%)"
    return [
        f"{len(records):,} of {possible:,}",
        passed,
        outcomes["gap"],
        f"{chosen:,} of {total:,}",
    ]


def grouped(records, key):
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def by_database(records):
    for file, text in DATABASES.items():
        ran = [r for r in records if f"/{file}::" in r["test"] and r["outcome"] != "skipped"]
        passed = sum(record["outcome"] == "passed" for record in ran)
        gaps = sum(record["outcome"] == "gap" for record in ran)
        samples = " or ".join(sorted({record.get("asked") or "a slice" for record in ran}))
        yield [text, f"{len(ran):,}", f"{passed:,}", gaps, samples or "none"]


def render(records, failures):
    counted = [record for record in records if "entry" in record and record["outcome"] != "skipped"]
    kinds = grouped(counted, "kind")
    by_kind = [
        [text, describe_dtypes(kinds[kind]), *tally(kinds[kind], kind=kind)]
        for kind, text in KINDS.items()
        if kind in kinds
    ]
    by_dtype = [
        [dtype, *tally(group, kind="values", dtype=dtype)]
        for dtype, group in sorted(grouped(kinds["values"], "dtype").items())
    ]
    gaps = [
        [
            ", ".join(f"`{entry}`" for entry in gap.entries.split()),
            ", ".join(gap.tests.split()),
            ", ".join(gap.dtypes.split()) or "all",
            gap.reason,
        ]
        for gap in GAPS
    ]
    others = "\n".join(["These tests failed too:\n", *(f"- `{test}`" for test in failures)])
    runs = Counter(r["run"] for r in records if r["outcome"] not in ("skipped", "crashed"))
    return PAGE.format(
        runs="\n".join(f"- {count:,} tests of {run}" for run, count in runs.most_common()),
        draws=oracle.DRAWS,
        torch=version("torch"),
        jax=version("jax"),
        kinds=table(["What is compared", "Dtypes", *TALLY], by_kind),
        dtypes=table(["Dtype", *TALLY], by_dtype),
        databases=table(["Database", *TALLY[:3], "Samples of each"], by_database(records)),
        gaps=table(["Entries", "Tests", "Dtypes", "Cause"], gaps),
        failures=others if failures else "No other test failed or crashed.",
    )


def describe_dtypes(records):
    names = sorted(grouped(records, "dtype"))
    return ", ".join(names) if len(names) < 5 else f"{len(names)} dtypes"


def main(log_path, page):
    # The other tests here say nothing of XLA's answers.
    about = re.compile(r"test_(ops|modules|optimizers|foreach|refs)\.py")
    records = {test: record for test, record in log.read(log_path).items() if about.search(test)}
    if not records:
        return f"{log_path} has no tests of this source with these versions, so {page} is unchanged"
    failures = [test for test, r in records.items() if r["outcome"] in ("failed", "crashed")]
    Path(page).write_text(render(records.values(), failures))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
