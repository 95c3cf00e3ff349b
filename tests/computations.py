"""Random programs that compute on real-valued matrices, at sizes where xlite changes its method.

A step is a Python expression over earlier values, so a program prints as a script. Steps are tried
on the CPU as they are drawn, and only those with finite results are kept.
"""

import functools
import math
import random
import re
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

DTYPES = [torch.float32] * 5 + [torch.float64, torch.float16, torch.bfloat16]
LARGEST = {torch.float64: 1e140, torch.float32: 1e31, torch.bfloat16: 1e31, torch.float16: 6e4}
"""Beyond this, whether a sum overflows may depend on the order of its terms."""
MAX_ELEMENTS = 1 << 21
MAX_WORK = 1 << 25
"""Multiplications in one product."""

_TUNED = re.compile(r"torch_xlite\.(backends\.cpu|lowering)\b")


@functools.cache
def thresholds(itemsize):
    """Every size that the compiler's passes and the rules name as a constant, in elements."""
    found = set()
    for module in [module for name, module in sys.modules.items() if _TUNED.match(name)]:
        for name, value in vars(module).items():
            if name.isupper() and type(value) is int:
                found.add(value // itemsize if re.search("BYTES|BLANK", name) else value)
    return sorted(size for size in found if 4 <= size <= MAX_ELEMENTS)


def data(kind, shape, dtype, scale, seed):
    generator = torch.Generator().manual_seed(seed)
    if kind == "indices":
        return torch.randint(scale, shape, generator=generator)
    drawn = {"constant": (), "equal rows": shape[-1:], "equal columns": (*shape[:-1], 1)}
    x = torch.randn(drawn.get(kind, shape), generator=generator, dtype=torch.float64)
    x = {"positive": torch.abs, "offset": lambda x: x / 100 + 1}.get(kind, lambda x: x)(x)
    return (x * scale).to(dtype).expand(shape).contiguous()


KINDS = ["normal"] * 6 + ["positive"] * 2 + ["offset", "constant", "equal rows", "equal columns"]
SCALES = {
    torch.float64: [1e9, 1e17, 1e60, 1e-9, 1e-60],
    torch.float32: [1e4, 1e9, 1e17, 1e30, 1e-9, 1e-17, 1e-25],
    torch.bfloat16: [1e4, 1e9, 1e17, 1e30, 1e-9, 1e-17, 1e-25],
    torch.float16: [100, 1e4, 1e-2],
}


class Op(NamedTuple):
    template: str
    """An expression. The methods of `_Fields` fill it in."""
    exact: bool = False
    """Whether IEEE 754 leaves one right result."""
    sums_gradients: bool = True
    """Whether the gradient is open in its last bits."""
    suits: Callable[[int, int], bool] = lambda rows, columns: True
    in_range: Callable[..., torch.Tensor] | None = None
    """Of the result and the operands. What is true of the CPU's result must be true of xlite's."""


def _exact(*templates, sums_gradients=False, **options):
    return [Op(template, True, sums_gradients, **options) for template in templates]


def _rounded(*templates, **options):
    return [Op(template, **options) for template in templates]


def _between(low, high):
    return lambda y, *_: (low <= y) & (y <= high)


def _rises(dim):
    return lambda y, *_: y.diff(dim=dim) >= 0


def _few_rows(rows, columns):
    return rows * rows * max(columns, 16) <= MAX_WORK


def _attends(rows, columns):
    return columns <= 130 and _few_rows(rows, 4 * columns) and rows > 1


ARITHMETIC = _exact(
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / {y}", "{x} * {number}", "{x} / {number}"],
    *["{x} + {number}", "{number} - {x}", "{x} ** 2", "{x} * {y} - {z}", "{x} * {x} - {y} * {y}"],
    *["sqrt({x}.abs())", "-{x}", "{x}.clone().mul_({y}).add_({z})"],
)
# Adding 0 settles the sign of a zero that ties with another, which is open.
EXACT = [
    *_exact(*["{x} + {part}", "{x} - {part}", "{x} * {part}", "{x} / {part}"], sums_gradients=True),
    *_exact(
        *["{x}.to({dtype})", "{x}.to({dtype}).to({x}.dtype)", "{x} * {y}.to({dtype})"],
        *["torch.where({x} > {y}, {x}, {z})", "({x} == {y}) * {z}", "({x} >= {part}) * {y}"],
        *["torch.maximum({x}, {y}) + 0", "{x}.relu() + 0", "{x}.clamp(-0.5, 0.7)", "{x}.floor()"],
        *["{x}.amax({dim}, True) + 0", "{x}.min({dim}, True).values + 0"],
        *["{x}.T", "{x}.T.contiguous()", "{x}.flip({dim})", "{x}.roll({taps}, {dim})"],
        *["{x}.reshape({x}.shape[::-1])", "{x}[::2]", "torch.cat([{x}, {y}], {dim})"],
        *["F.pad({x}, (1, 2))", "{x}.slice_scatter({y}[1:], 0, 1)", "{x}.tril()"],
        *["{x}.sort(dim={dim}, stable=True).values", "{x}.detach().topk({k}).values + 0"],
    ),
    *_exact(
        *["{x} - {x}.amin({dim}, True) + 0", "{x}.gather(1, {index})", "{x}.cummax({dim}).values"],
        sums_gradients=True,
    ),
    *_exact("F.max_pool1d({x}, {taps}, 1, {taps} // 2) + 0", sums_gradients=True),
    *_exact(
        "({x}[:, None] - {x}[None]).flatten(1)",
        sums_gradients=True,
        suits=lambda rows, columns: rows * rows * columns <= MAX_ELEMENTS // 4,
    ),
]
ROUNDED = [
    *_rounded(
        *["{x}.sum({dim}, True)", "{x}.sum().view(1, 1)", "{x}.mean({dim}, True)"],
        *["{x}.mean().view(1, 1)", "{x}.prod({dim}, True)", "{x}.logsumexp({dim}, True)"],
        *["{x}.scatter_add(1, {index}, {y})", "F.avg_pool1d({x}, {taps}, 1, {taps} // 2)"],
        *["{x}.cumprod({dim})", "{x}.logcumsumexp({dim})"],
        "F.interpolate({x}[None], {k} + 1, mode='linear')[0]",
        "F.grid_sample({x}[None, None], {grid}, align_corners=False)[0, 0]",
    ),
    *_rounded(
        *["{x}.var({dim}, keepdim=True)", "{x}.std({dim}, keepdim=True)", "{x}.std().view(1, 1)"],
        *["{x}.norm(dim={dim}, keepdim=True)", "{x}.norm().view(1, 1)"],
        *["{x}.norm(1, {dim}, True)", "F.mse_loss({x}, {y}).view(1, 1)"],
        "F.cross_entropy({x}, {index}[:, 0]).view(1, 1)",
        in_range=_between(0, math.inf),
    ),
    *_rounded(
        "torch.cdist({x}, {y}, compute_mode='donot_use_mm_for_euclid_dist')",
        suits=lambda rows, columns: _few_rows(rows, 8 * columns),
        in_range=_between(0, math.inf),
    ),
    *_rounded("torch.cumsum({x}, 0)", in_range=_rises(0)),
    *_rounded("torch.cumsum({x}.abs(), 1)", in_range=_rises(1)),
    *_rounded(
        *["{x} @ {weight}.T", "{x} @ {weight}.T.contiguous()", "F.linear({x}, {weight}, {bias})"],
        *["({x} @ {row})[:, None]", "({x}.flatten() @ {y}.flatten()).view(1, 1)"],
        "F.conv1d({x}, {stencil}, padding={taps} // 2, groups=len({x}))",
        "F.conv1d({x}, {kernel}, padding={taps} // 2)",
    ),
    *_rounded("{x} @ {y}.T", suits=_few_rows),
    *_rounded("{x}.T @ {y}", suits=lambda rows, columns: _few_rows(columns, rows)),
    *_rounded(
        *["torch.softmax({x}, {dim})", "{x}.sigmoid()", "torch.special.ndtr({x})"],
        in_range=_between(0, 1),
    ),
    *_rounded("{x}.log_softmax({dim})", "F.logsigmoid({x})", in_range=_between(-math.inf, 0)),
    *_rounded(
        *["F.layer_norm({x}, {x}.shape[1:])", "F.layer_norm({x}, {x}.shape[1:], {row}, {row})"],
        *["F.rms_norm({x}, {x}.shape[1:], {row}, 1e-6)", "F.group_norm({x}[None], 1)[0]"],
        "F.batch_norm({x}, None, None, {row}, {row}, training=True)",
    ),
    *_rounded(
        "attention({x}, {y}, {z}, is_causal=False)",
        "attention({x}, {y}, {z}, is_causal=True)",
        suits=_attends,
    ),
    *_rounded(
        *["{x}.tanh()", "torch.erf({x})", "{x}.sin()", "{x}.cos()", "F.normalize({x}, dim={dim})"],
        in_range=_between(-1, 1),
    ),
    *_rounded("F.softplus({x})", "{x}.exp()", in_range=_between(0, math.inf)),
    *_rounded(
        *["F.gelu({x})", "F.gelu({x}, approximate='tanh')", "F.silu({x})", "F.mish({x})"],
        in_range=lambda y, x: y.abs() <= x.abs(),
    ),
    *_rounded(
        *["F.elu({x})", "{x}.abs().log()", "{x}.abs().log1p()", "{x}.expm1()", "{x}.abs().rsqrt()"],
        *["{x}.lerp({y}, 0.3)", "{x}.addcmul({y}, {z})", "{x}.add({y}, alpha={number})"],
    ),
]
OPS = [*ARITHMETIC, *EXACT, *ROUNDED]


def attention(*matrices, **options):
    return F.scaled_dot_product_attention(*(x[None, None] for x in matrices), **options)[0, 0]


def sqrt(x):
    """The CPU's kernel for float32 and float64 can be an ulp off. NumPy's rounds correctly."""
    y = torch.sqrt(x)
    if x.is_cpu and x.itemsize > 2:
        y.data.copy_(torch.from_numpy(np.sqrt(x.detach().numpy())))
    return y


class Step(NamedTuple):
    name: str
    op: Op
    code: str
    operands: tuple[str, ...]
    repeats: str | None = None
    """An earlier value that this one computes again."""

    def __call__(self, *operands):
        return eval(self.code, globals(), dict(zip(self.operands, operands)))

    def __str__(self):
        return f"{self.name} = {self.code}"


class Program(NamedTuple):
    inputs: dict[str, tuple]
    """The arguments of `data` for each."""
    steps: list[Step]
    backward: bool

    def __str__(self):
        inputs = [f"{name} = data{arguments}" for name, arguments in self.inputs.items()]
        return "\n".join([*inputs, *map(str, self.steps)])


def generate(seed):
    """A program around one of the ops. Successive seeds go through all of them."""
    draw = random.Random(seed)
    main = random.Random(0).sample(OPS, len(OPS))[seed % len(OPS)]
    while True:
        builder = _Builder(draw, main)
        for _ in range(draw.randint(0, 2)):
            builder.add(draw.choice(ARITHMETIC))
        if builder.add(main):
            break
    for _ in range(draw.randint(3, 6)):
        if draw.random() < 0.1:
            builder.repeat()
        else:
            builder.add(draw.choice(draw.choices([ARITHMETIC, EXACT, ROUNDED], [5, 3, 2])[0]))
    used = {name for step in builder.steps for name in step.operands}
    inputs = {name: arguments for name, arguments in builder.inputs.items() if name in used}
    return Program(inputs, builder.steps, backward=draw.random() < 0.5)


class _Builder:
    def __init__(self, draw, op):
        self.draw, self.inputs, self.steps, self.values = draw, {}, [], {}
        dtype = draw.choice(DTYPES)
        self.sizes = thresholds(dtype.itemsize)
        self.kind = draw.choice(KINDS)
        self.scale = draw.choice(SCALES[dtype]) if draw.random() < 0.35 else draw.choice([1, 1, 5])
        while not op.suits(*(shape := self.shape())):
            pass
        self.matrices = [self.input(shape, dtype, self.kind, self.scale)]
        """The values that a step may take up."""

    def near(self, limit):
        """A size at or beside a threshold or a small multiple of one, which is at most `limit`."""
        sizes = [size * times for size in self.sizes for times in (1, 1, 1, 2, 4)]
        sizes = [size + self.draw.randint(-1, 1) for size in sizes if size < limit]
        return self.draw.choice([*sizes, *[1, 2, 3][:limit] * (1 + len(sizes) // 12)])

    def shape(self):
        """One side is near a threshold, and the other puts the total just under or over one."""
        # The largest take so much longer that they are drawn less often.
        weights = [min(size / 1024, 1, (65536 / size) ** 0.6) for size in self.sizes]
        total = self.draw.choices(self.sizes, weights)[0]
        side = self.near(total)
        other = max(1, -(-total // side) - self.draw.randint(0, 1))
        return self.draw.choice([(side, other), (other, side)])

    def input(self, shape, dtype, kind=None, scale=None):
        if kind is None:
            alike = self.draw.random() < 0.5 and self.scale <= max(SCALES[dtype])
            alike = alike and self.scale >= min(SCALES[dtype])
            kind, scale = (self.kind, self.scale) if alike else (self.draw.choice(KINDS), 1)
        name = f"a{len(self.inputs)}"
        self.inputs[name] = kind, tuple(shape), dtype, scale, self.draw.getrandbits(16)
        self.values[name] = data(*self.inputs[name])
        return name

    def add(self, op):
        """Append a step, if the op suits the value that is drawn for it."""
        x = self.matrices[-1] if self.draw.random() < 0.7 else self.draw.choice(self.matrices)
        if not op.suits(*self.values[x].shape):
            return False
        code = op.template.format_map(_Fields(self, x))
        operands = tuple(dict.fromkeys(re.findall(r"\b[av]\d+\b", code)))
        step = Step(f"v{len(self.steps)}", op, code, operands)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = step(*(self.values[name] for name in operands))
        except (RuntimeError, ValueError):  # A dtype or a size that the CPU refuses.
            return False
        if result.numel() > 2 * MAX_ELEMENTS + 2 or not is_moderate(result):
            return False
        self._append(step, result)
        return True

    def repeat(self):
        """Compute a value again, from copies of its operands."""
        step = self.draw.choice(self.steps)
        code = re.sub(r"\b[av]\d+\b", r"\g<0>.clone()", step.code)
        again = step._replace(name=f"v{len(self.steps)}", code=code, repeats=step.name)
        self._append(again, self.values[step.name])

    def _append(self, step, result):
        self.steps.append(step)
        self.values[step.name] = result
        self.matrices.append(step.name)


def is_moderate(x):
    return bool(x.detach().abs().max() <= LARGEST[x.dtype])


class _Fields(dict):
    """Draws what a template names, once for each name."""

    def __init__(self, builder, x):
        super().__init__(x=x)
        self.builder, self.draw = builder, builder.draw
        self.like = builder.values[x]
        self.rows, self.columns = self.like.shape

    def __missing__(self, name):
        self[name] = getattr(self, name)()
        return self[name]

    def _new(self, *shape):
        return self.builder.input(shape, self.like.dtype)

    def _any(self, *shapes):
        """An earlier value of one of these shapes, more often than a new one."""
        values = ((name, self.builder.values[name]) for name in self.builder.matrices)
        known = [name for name, x in values if x.shape in shapes and x.dtype == self.like.dtype]
        if self.draw.random() < 0.5:
            known = [name for name in known if name not in self.values()]
        if known and self.draw.random() < 0.7:
            return self.draw.choice(known)
        return self._new(*self.draw.choice(shapes))

    def _count(self, work):
        """A size by which a product of this much work may be multiplied."""
        return self.builder.near(max(1, min(MAX_WORK // work, 600)))

    def y(self):
        return self._any(self.like.shape)

    z = y

    def part(self):
        return self._any((self.rows, 1), (1, self.columns), (1, 1))

    def row(self):
        return self._new(self.columns)

    def outputs(self):
        return self._count(max(self.rows, 32) * max(self.columns, 32))

    def weight(self):
        return self._new(self["outputs"], self.columns)

    def bias(self):
        return self._new(self["outputs"])

    def taps(self):
        return self.builder.near(34 if self.like.numel() < MAX_WORK // 128 else 3)

    def stencil(self):
        return self._new(self.rows, 1, self["taps"])

    def kernel(self):
        work = max(self.rows, 32) * max(self.columns, 32) * self["taps"]
        return self._new(self._count(work), self.rows, self["taps"])

    def index(self):
        return self.builder.input(self.like.shape, torch.int64, "indices", self.columns)

    def grid(self):
        return self.builder.input((1, *self.like.shape, 2), self.like.dtype, "normal", 0.5)

    def k(self):
        return self.builder.near(self.columns)

    def dim(self):
        return self.draw.randint(0, 1)

    def number(self):
        return self.draw.choice([0.7, 3, 0.1, 1.3, 1 / 3, 1e-3, 100.0, 1e9])

    def dtype(self):
        return self.draw.choice(list(LARGEST))
