"""Rounds each product once, so that all its readers see one value.

XLA copies a product into each kernel that needs it, and fuses it there, unrounded, with any sum
that follows. `a * a - b * b` is then not 0 where a equals b, and no option stops that. So each
is given a sum of its own to fuse with: `a * b + -0.0` is the rounded product whatever its sign, in
one instruction, and the compiler cannot drop a zero that it does not know.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from torch_xlite import _compat
from torch_xlite.ir.primitives import Node, emit, flatten

# These are products, or XLA writes them out as formulas that end in one.
_PRODUCTS = frozenset(
    """acos asin asinh atanh cosh erf_inv erfc exp exp2 expm1 integer_pow log1p mul reduce_prod
    rsqrt sinh square""".split()  # noqa: SIM905
)
_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Rounding:
    """Emits the operations of one program. Make it in the outermost trace, as loops share it."""

    def __init__(self, form: Callable[[Node], Sequence[Any]] = Node.again) -> None:
        """`form` emits the operations of whatever is `run`, such as the bodies of loops."""
        self._form = form
        self._zeros = {name: lax.optimization_barrier(jnp.asarray(-0.0, name)) for name in _DTYPES}

    def run(self, program: core.ClosedJaxpr, *arguments: Array) -> list[Array]:
        """Trace the program again."""
        return emit(flatten(program), arguments, lambda node: self.emit(node, self._form))

    def emit(self, node: Node, form: Callable[[Node], Sequence[Any]]) -> Sequence[Any]:
        """The results of the operation, which `form` emits unless it holds products of its own."""
        if node.may_contract:
            return form(node)
        # JAX chooses the branch of a platform as it lowers, and has those only in its own library.
        if node.name in _CONTROL_FLOW and not node.eqn.params.get("branches_platforms"):
            return _CONTROL_FLOW[node.name](self.run, node.eqn.params, node.arrays)
        if node.name == "mul" and node.outputs[0].aval.dtype.kind == "c":
            return [self._complex_product(*node.arrays)]
        return list(map(self.hidden, form(node))) if node.name in _PRODUCTS else form(node)

    def hidden(self, x: Array) -> Array:
        """The same value, of which the compiler knows nothing. A product is rounded."""
        zero = self._zeros.get(x.dtype.name)
        return x if zero is None else lax.add(x, zero)

    def _complex_product(self, x: Array, y: Array) -> Array:
        (a, b), (c, d) = ((lax.real(z), lax.imag(z)) for z in (x, y))
        ac, bd, ad, bc = (self.hidden(lax.mul(*pair)) for pair in ((a, c), (b, d), (a, d), (b, c)))
        return lax.complex(ac - bd, ad + bc)


Run = Callable[..., list[Array]]


def _scan(run: Run, params: dict[str, Any], operands: list[Any]) -> list[Array]:
    fixed, first, inputs = _compat.scan_operands(params, operands)

    def step(carried: list[Array], sliced: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(params["jaxpr"], *fixed, *carried, *sliced)
        return results[: len(first)], results[len(first) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(step, first, inputs, **options)
    return [*last, *stacked]


def _while(run: Run, params: dict[str, Any], operands: list[Any]) -> list[Array]:
    middle, end = np.cumsum([params["cond_nconsts"], params["body_nconsts"]])

    def goes_on(carried: list[Array]) -> Array:
        return run(params["cond_jaxpr"], *operands[:middle], *carried)[0]

    def step(carried: list[Array]) -> list[Array]:
        after = run(params["body_jaxpr"], *operands[middle:end], *carried)
        if not params["cond_jaxpr"].out_avals[0].ndim:
            return after
        each = goes_on(carried)  # Under `vmap`, each element of the batch ends by itself.
        masks = (lax.broadcast_in_dim(each, x.shape, range(each.ndim)) for x in after)
        return list(map(lax.select, masks, after, carried))

    return lax.while_loop(lambda carried: goes_on(carried).any(), step, operands[end:])


def _cond(run: Run, params: dict[str, Any], operands: list[Any]) -> list[Array]:
    branches = [functools.partial(run, branch) for branch in params["branches"]]
    return lax.switch(operands[0], branches, *operands[1:])


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
