"""Every private PyTorch or JAX name that differs between versions."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax
import numpy as np
import torch
from jax._src import config as jax_config
from jax._src import hardware_utils, lib, mesh, xla_bridge
from jaxlib import lapack, xla_client

OLD_CHOLESKY = [torch.ops.aten.cholesky] if hasattr(torch.ops.aten, "cholesky") else []
"""The op, unless this is torch 2.14 or later."""

# Older versions give NaN for a value that is too large for this dtype.
E4M3_SATURATES = torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).item() == 448

OLD_EMITTER = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
"""The options that choose XLA's older code generator for the CPU, where it still has that."""


def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def configured_cpu_devices() -> int:
    return xla_bridge.num_cpu_devices.value


def count_accelerators() -> int:
    """The visible GPUs or TPUs, as their drivers tell without being started."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
        if (gpus := torch.cuda._device_count_nvml()) > 0:
            return gpus
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Have libraries take the paths that read no values, as they do under `torch.export`."""
    from torch._export.utils import _compiling_state_context

    with _compiling_state_context():
        yield


_aval = functools.lru_cache(maxsize=4096)(jax.core.ShapedArray)


def put(host: np.ndarray, sharding: jax.sharding.Sharding, device: Any) -> jax.Array:
    """`jax.device_put` at an eighth of the cost, and at full width whatever the user's settings."""
    aval = _aval(host.shape, host.dtype)
    array: Any = xla_client.batched_device_put(aval, sharding, [host], [device], enable_x64=True)
    return array


# Where there is this argument, the checks that it turns off refuse every result.
_UNCHECKED = (True,) * ("_skip_checks" in str(xla_client.array_result_handler.__doc__))


def execute(executable: Any, arguments: list[jax.Array], handlers: list[Any]) -> list[Any]:
    """`executable.execute`, which works out each result's type anew. `handlers` starts empty."""
    if handlers:
        return executable.execute_sharded(arguments).consume_with_handlers(handlers)
    results = executable.execute(arguments)
    handlers[:] = [
        xla_client.array_result_handler(_aval(x.shape, x.dtype), x.sharding, True, *_UNCHECKED)
        for x in results
    ]
    return results


@contextlib.contextmanager
def apart_from_users_jax() -> Iterator[None]:
    """Leave, on this thread, the user's trace and mesh, and write nothing to their cache."""
    home = mesh if hasattr(mesh, "device_context") else jax_config
    meshes = home.abstract_mesh_context_manager, home.device_context
    empty = mesh.empty_abstract_mesh, mesh.empty_concrete_mesh
    # `jax.set_mesh(None)` does this, but not within the user's `shard_map`.
    before = [setting.swap_local(value) for setting, value in zip(meshes, empty)]
    try:
        with (
            jax.core.eval_context(),
            jax_config.persistent_cache_min_compile_time_secs(math.inf),
            # Or a table would become an argument that only JAX's own caller knows to pass.
            jax_config.embedded_constants_max_bytes(2**62),
        ):
            yield
    finally:
        for setting, value in zip(meshes, before):
            setting.set_local(value)


def fake_kernel_entry(op: Any) -> tuple[dict[Any, Any], Any, bool]:
    """Where a higher-order op's kernel for fake tensors is, and whether it is given the mode."""
    shared = torch._higher_order_ops.utils.registered_hop_fake_fns
    if op in shared:
        return shared, op, False
    return op.python_key_table, torch._subclasses.FakeTensorMode, True


def hide_from_dynamo(code: CodeType) -> None:
    """Make Dynamo skip the frames of this code, and those of whatever it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def synchronous_cpu_device() -> Any:
    """The device of a new client, which runs each program on the thread that calls it."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def collector_callback() -> tuple[Any, Any]:
    """What JAX has in `gc.callbacks`, and the built-in function that is all that it calls."""
    return lib._xla_gc_callback, lib._jax.collect_garbage


def hardware_fingerprint(device: Any) -> str:
    """A text that differs between devices which cannot run each other's programs."""
    topology = xla_client.get_topology_for_devices([device]).fingerprint()
    return f"{device.id} {device.device_kind} {device.client.platform_version} {topology}"


def optimization_settings() -> list[Any]:
    """The user's settings that JAX passes on to XLA's compiler, as this thread sees them."""
    names = (
        *("disable_most_optimizations", "enable_remat_opt_pass", "xla_profile_version"),
        *("optimization_level", "exec_time_optimization_effort"),
        *("memory_fitting_level", "memory_fitting_effort"),
    )
    values = jax.config.values
    return [values.get(f"jax_{name}") for name in names]


def deserialize(code: bytes, device: Any) -> Any:
    """The executable that `serialize` gave these bytes for."""
    if b"lapack_" in code:
        lapack._lapack.initialize()  # JAX does this as it lowers, which a loaded program skips.
    return device.client.deserialize_executable(code, [device])


def bind(eqn: Any, operands: Any, changes: dict[str, Any]) -> list[Any]:
    """The results of a jaxpr's equation on other operands, with some parameters changed."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return results if eqn.primitive.multiple_results else [results]


def scan_operands(params: dict[str, Any], operands: list[Any]) -> list[list[Any]]:
    """A scan's constants, what it carries, and what it runs along."""
    if "ft_in" in params:
        return [list(part) for part in params["ft_in"].update(operands).unpack()]
    middle, end = params["num_consts"], params["num_consts"] + params["num_carry"]
    return [operands[:middle], operands[middle:end], operands[end:]]
