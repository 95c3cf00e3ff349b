"""The gates of recurrent cells."""

from jax import Array, lax

from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.lowering.rules.recurrent_cells import activated


@kernels.replaces(activated)
def gates_apart(gates: tuple[Array, ...]) -> tuple[Array, ...]:
    """One kernel for several gates takes four times as long as one for each."""
    return lax.optimization_barrier(gates)
