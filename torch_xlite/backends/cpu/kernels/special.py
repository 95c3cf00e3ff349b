"""Special functions of many elements, which ATen computes without going to double precision."""

from typing import Any

from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.lowering.rules.special import costly_function


@kernels.replaces(costly_function, when=library.suits_elements)
def aten_special_function(op: Any, x: Array) -> Array:
    return library.elementwise(op, x)
