"""The interface of a backend, and the plain one, which runs the portable rules on any platform."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax import Array
from jax.extend import core

from torch_xlite import _compat
from torch_xlite.backends.program import Program
from torch_xlite.backends.rounding import Rounding
from torch_xlite.ir import rewrites
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.signature import Entry
from torch_xlite.lowering.candidates import Kernels
from torch_xlite.lowering.checks import Failure

T = TypeVar("T")

DISABLED_PASSES = (
    "algsimp",  # It rewrites x / c, log(exp(x)), mask * nan and more into something else.
    "reshape-mover",  # Only `algsimp` cancels what it adds, so it can overflow the stack.
)
DROPS_BARRIERS, HOISTS_LOOPS = "cse_barrier_expander", "small-while-loop-hoisting"
"""On the CPU, the first pass drops barriers before fusion, and so undoes `Rounding`. The second
makes one kernel of a small loop, with an emitter that crashes on a barrier."""
COMPILER_OPTIONS: dict[str, Any] = {
    # Or a bfloat16 result would skip its rounding.
    "xla_allow_excess_precision": False,
    # YNNPACK's max and min lose NaNs, so it gets only matrix products.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def options_without(*passes: str) -> dict[str, Any]:
    return COMPILER_OPTIONS | {"xla_disable_hlo_passes": ",".join((*DISABLED_PASSES, *passes))}


class Lowering(NamedTuple):
    module: jax.stages.Lowered
    options: dict[str, Any]


class Outcome(NamedTuple):
    """What a run gives."""

    outputs: Sequence[Array]
    failures: dict[int, Failure]
    """By the entry that failed."""
    stopped: tuple[int, Program] | None = None
    """If only the first entries have run: how many, and what stands for the program."""


class HostKernel(NamedTuple):
    """How the first tier runs an op on CPU tensors. By default, that is with ATen's kernel."""

    function: Callable[[tuple[Any, ...], torch.Generator], Sequence[Any] | None] | None = None
    """From the schema's arguments and the call's generator, gives the returns. It may decline, with
    None, before it has changed anything. NotImplemented leaves all calls of that key to ATen."""
    min_bytes: Mapping[torch.dtype | None, int] = {None: 0}
    """The function can be skipped unless an argument has one of these dtypes, and one is as large
    as that says. None stands for any."""
    undone: bool = False
    """Whether a smaller call keeps a copy of what it writes, and puts that back if it fails."""
    reads: bool = False
    """Whether the host learns something of the values, so that deferring the op gains nothing."""


Compile = Callable[[Graph, "Backend"], Program]


class Backend:
    """One device. A platform's backend overrides what it does better."""

    patterns = rewrites.patterns
    kernels = Kernels()
    rounding: Callable[[], Rounding] = Rounding
    copies_uploads = False
    """Whether `put` is done with the host's memory once its array is ready."""
    interprets = False
    """Whether it has a first tier, with `to_host`, `from_host` and `interpret`."""
    pads = True
    """Whether padding may change last bits. With a first tier, changing lengths do not need it."""

    def __init__(self, index: int, device: Any) -> None:
        self.index, self.device = index, device
        self.sharding = jax.sharding.make_single_device_sharding(device)

    def successor(self) -> "Backend":
        """What is to serve the device from now on. It takes this one's arrays with `from_jax`."""
        return self

    @classmethod
    def switches(cls) -> set[str]:
        """The names that `XLITE_DISABLE` takes."""
        return cls.patterns.names() | cls.kernels.names()

    def fingerprint(self) -> Any:
        """Something whose `repr` differs between devices that cannot share compiled programs."""
        variables = [os.environ.get(name) for name in ("PJRT_NPROC", "NPROC")]
        cores = os.cpu_count(), len(os.sched_getaffinity(0)), variables
        return type(self).__name__, _compat.hardware_fingerprint(self.device), cores

    def capacity(self) -> int:
        """The bytes of memory that the device has."""
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.memory_stats().get("bytes_limit", host)

    def memory_stats(self) -> dict[str, int]:
        """Those of XLA's allocator, which may have none."""
        return self.device.memory_stats() or {}

    def has_spare_core(self) -> bool:
        """Whether a compile can run beside the first tier without slowing it."""
        return False

    def release(self) -> None:
        """Free the buffers that it keeps between runs."""

    def put(self, host: np.ndarray) -> Array:
        """An array of these values. It may share the memory, so nobody may write to it again."""
        return _unguarded(_compat.put, host, self.sharding, self.device)

    def get(self, array: Array) -> np.ndarray:
        """The array's values, read-only. They may be a view of XLA's buffer."""
        if self.copies_uploads:  # An array would keep the host's copy for as long as it lives.
            array = jax.make_array_from_single_device_arrays(array.shape, self.sharding, [array])
        return _unguarded(np.asarray, array, None, "C")

    def to_jax(self, array: Array) -> Array:
        """One of its arrays, as one that the user's JAX can take."""
        return array

    def from_jax(self, array: Array) -> Array:
        """Any array, as one that its programs can take."""
        with self.settings():
            return jax.device_put(array, self.device)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Choose its kernels, and pin every JAX setting that could change an answer or raise."""
        with (
            self.kernels.chosen(),
            jax.enable_x64(True),
            jax.default_device(self.device),
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.no_tracing(False),
            jax.check_tracer_leaks(False),
            jax.transfer_guard("allow"),
            _compat.apart_from_users_jax(),
        ):
            yield

    def lower(self, program: Program, traced: core.ClosedJaxpr, donated: int) -> Lowering:
        """What XLA is to compile. The first `donated` arguments give their buffers to outputs."""

        def function(*arrays: Array) -> list[Array]:
            return self.rounding().run(traced, *arrays)

        jitted = jax.jit(
            function, donate_argnums=range(donated), keep_unused=True, out_shardings=self.sharding
        )
        specs = (
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding) for x in traced.in_avals
        )
        return Lowering(jitted.lower(*specs), self.options(program))

    def options(self, program: Program) -> dict[str, Any]:
        """For the compiler."""
        return options_without(*(DROPS_BARRIERS, HOISTS_LOOPS) * (self.device.platform == "cpu"))

    def execute(self, program: Program, arguments: list[Array], dead: list[Array]) -> Outcome:
        """Run a compiled program to its end. `dead` holds the last references to its arrays."""
        dead.clear()
        return self._outcome(
            program, _compat.execute(program.executable, arguments, program.handlers)
        )

    def to_host(self, array: Array, shared: bool) -> torch.Tensor:
        """A CPU tensor of the array's bytes that may be written. It takes the array over."""
        raise NotImplementedError

    def from_host(self, tensor: torch.Tensor) -> Array | np.ndarray:
        """All of a CPU tensor's storage, which it takes over."""
        raise NotImplementedError

    def interpret(self, entry: Entry, hosts: dict[int, torch.Tensor], compile_op: Compile) -> None:
        """Run one op on the slots' memory, in place. Raises `OpFailed` for a bad op."""
        raise NotImplementedError

    def _outcome(self, program: Program, results: list[Array]) -> Outcome:
        results[-1].block_until_ready()
        failures = program.failures(results, self.get) if program.checks else {}
        return Outcome(results[: len(program.outputs)], failures)


def _unguarded(transfer: Callable[..., T], *arguments: Any) -> T:
    """Lift the user's transfer guard only once it has refused, since lifting it is slow."""
    try:
        return transfer(*arguments)
    except jax.errors.JaxRuntimeError:
        with jax.transfer_guard("allow"):
            return transfer(*arguments)
