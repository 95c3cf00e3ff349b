"""Matrix products in the first tier, by a faster kernel than ATen would choose.

MKL takes a slow path on processors that are not Intel's: it leaves out AVX-512, and gives a product
of few rows one thread. ATen's own loops for half types are up to a hundred times slower than a
product in float32. A call that is not plainly sound goes to ATen, for its error.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_xlite.backends.cpu.memo import memo
from torch_xlite.backends.portable import HostKernel
from torch_xlite.lowering import schemas
from torch_xlite.lowering.rules.quantized import STEP
from torch_xlite.lowering.schemas import OpOverload

aten, mkldnn = torch.ops.aten, torch.ops.mkldnn

MIN_BYTES = 1 << 19
"""Below this, oneDNN's cost for each call outweighs its gain."""
MIN_HALF_BYTES = 1 << 12
FEW_ROWS = 8
MAX_PACKED_ROWS = 48
"""Beyond this many, ATen's kernel for bfloat16 and int8 is slower than a product in float32."""
BLOCK = 1 << 18
"""This many weights stay in the cache as floats."""
MAX_EXACT_TERMS = 1 << 10
"""A sum of this many products of int8 is exact in float32."""

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def find(op: OpOverload) -> HostKernel | None:
    if op is aten._weight_int8pack_mm.default:
        return HostKernel(_with_int8_weights)
    if op is torch.ops.xlite.int4_mm.default:
        return HostKernel(_with_int4_weights)
    if op is aten._int_mm.default and not torch.cpu._is_vnni_supported():
        return HostKernel(_of_integers)
    if op not in _PRODUCTS or not torch.backends.mkldnn.is_available():
        return None
    halves = slow_halves()
    dtypes = halves + (torch.float32,) * (has_slow_mkl() and op in _PRODUCTS[:2])
    least: Any = {dtype: MIN_HALF_BYTES if dtype in halves else MIN_BYTES for dtype in dtypes}
    function = functools.partial(_product, schemas.caller(op), least)
    return HostKernel(function, least) if least else None


@functools.cache
def slow_halves() -> tuple[torch.dtype, ...]:
    """The half types for which the processor has no products."""
    bfloat16, float16 = mkldnn._is_mkldnn_bf16_supported(), mkldnn._is_mkldnn_fp16_supported()
    return (torch.bfloat16,) * (not bfloat16) + (torch.float16,) * (not float16)


@functools.cache
def has_slow_mkl() -> bool:
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@functools.cache
def has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(plain: schemas.Caller, least: Any, arguments: tuple[Any, ...], _: Any) -> Any:
    bias, a, b, *factors = (None, *arguments) if len(arguments) == 2 else arguments
    dtype = a.dtype
    same = dtype == b.dtype and (bias is None or bias.dtype == dtype)
    if not (
        same and a.ndim == b.ndim >= 2 and max(a.nbytes, b.nbytes) >= least.get(dtype, 1 << 62)
    ):
        return NotImplemented
    rows = a.shape[-2]
    if dtype != torch.float32:
        # ATen is quick at a few dot products for each column, and then a cast would be most of it.
        if b.stride(-2) == 1 and rows < 16:
            return NotImplemented
        return (plain([x.float() if torch.is_tensor(x) else x for x in arguments])[0].to(dtype),)
    fits = a.ndim == 2 and a.shape[1] == len(b) and a.numel() > 0 < b.numel()
    simple = bias is None or (bias.shape == b.shape[1:] and factors == [1, 1])
    dense = b.is_contiguous() or b.t().is_contiguous()
    marked = a.is_neg() or b.is_neg() or (bias is not None and bias.is_neg())
    if not (fits and simple and dense) or marked:
        return NotImplemented
    if rows == 1 == b.stride(0) and b.shape[1] % torch.get_num_threads() == 0:
        return (_by_stripes(a, b) if bias is None else _by_stripes(a, b).add_(bias),)
    if rows <= FEW_ROWS or has_wide_vectors():
        bias = None if bias is None else bias.contiguous()
        return (mkldnn._linear_pointwise.default(a, b.t(), bias, "none", [], ""),)
    return NotImplemented


def _by_stripes(row: Tensor, b: Tensor) -> Tensor:
    """MKL gives each product of a batch its own thread, at a fraction of oneDNN's cost to call."""
    count, (terms, width) = torch.get_num_threads(), b.shape
    stripes = b.as_strided((count, terms, width // count), (terms * width // count, 1, terms))
    return torch.bmm(row.expand(count, 1, terms), stripes).resize_(1, width)


def _in_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32, with no copy of all of the weight."""
    wide, rows = x.float(), max(64, BLOCK // weight.shape[1])
    return torch.cat([wide @ block.float().t() for block in weight.split(rows)], 1)


def _are_factors(x: Tensor, weight: Tensor) -> bool:
    fit = x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1]
    return fit and weight.dtype == torch.int8 and weight.numel() > 0


def _with_int8_weights(arguments: tuple[Any, ...], _: Any) -> Any:
    """ATen has more than a plain loop only for bfloat16, and then reads whole steps of a row."""
    x, weight, scales = arguments
    floats = x.dtype == scales.dtype and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    if floats and _are_factors(x, weight) and scales.shape == weight.shape[:1]:
        quick = x.dtype == torch.bfloat16 and len(x) <= MAX_PACKED_ROWS and x.shape[1] % STEP == 0
        if not quick:
            return (_in_blocks(x, weight).mul_(scales).to(x.dtype),)
    return NotImplemented


def int4_levels(weight: Tensor) -> Tensor:
    return aten._convert_weight_to_int4pack_for_cpu(weight.int().contiguous() + 8, 1)


def int4_steps(scale: Tensor, zero: Tensor | None) -> Tensor:
    """For each group and each row, the step between two levels and the value of level 0."""
    offset = torch.zeros_like(scale) if zero is None else -zero.float() * scale
    return torch.stack([scale.t(), offset.t()], -1).bfloat16()


def _with_int4_weights(arguments: tuple[Any, ...], _: Any) -> Any:
    x, weight, scale, zero = arguments
    if len(x) > MAX_PACKED_ROWS:
        groups = weight.reshape(*scale.shape, -1).float()
        groups = groups if zero is None else groups.sub_(zero[..., None])
        return ((x.float() @ groups.mul_(scale[..., None]).view(weight.shape).t()).to(x.dtype),)
    sources = [each for each in (weight, scale, zero) if each is not None]
    levels, steps = memo.get(
        sources, "int4", lambda: (int4_levels(weight), int4_steps(scale, zero))
    )
    group = weight.shape[1] // scale.shape[1]
    return (torch._weight_int4pack_mm_for_cpu(x.contiguous(), levels, group, steps),)


def _of_integers(arguments: tuple[Any, ...], _: Any) -> Any:
    a, b = arguments
    if not (a.dtype == torch.int8 and b.ndim == 2 and _are_factors(a, b.t()) and len(a) > FEW_ROWS):
        return NotImplemented
    parts = map(_in_blocks, a.split(MAX_EXACT_TERMS, 1), b.t().split(MAX_EXACT_TERMS, 1))
    return (functools.reduce(Tensor.add_, map(Tensor.int, parts)),)
