"""Programs on disk, so that a later process neither traces nor compiles them.

The cache is disposable: whatever is wrong with it, the program is compiled again. A program is
native code, so nothing is loaded from a place that another user could have written.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
import tempfile
from pathlib import Path

import jax
import jaxlib
import torch

from torch_xlite import _compat
from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program
from torch_xlite.ir.graph import Graph
from torch_xlite.runtime import modes
from torch_xlite.runtime.metrics import counts

MAX_BYTES = 1 << 30
MAX_FILES = 2048

_SUFFIX = ".xlite"  # Nothing else in the folder is ever deleted.
_DIGEST_BYTES = hashlib.sha256().digest_size


def load(graph: Graph, backend: Backend) -> Program | None:
    path = _path(graph, backend)
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            if not (_is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(path, payload):
        return None  # The next `store` replaces it.
    program, code = pickle.loads(payload)
    try:
        program.executable = _compat.deserialize(code, backend.device)
    except jax.errors.JaxRuntimeError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    counts.disk_cache_hits += 1
    return program


def store(graph: Graph, backend: Backend, program: Program) -> None:
    path = _path(graph, backend)
    if path is None or program.executable is None:
        return
    code = program.executable.serialize()
    payload = pickle.dumps((dataclasses.replace(program, executable=None, handlers=[]), code))
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        _trim(path.parent, MAX_BYTES - len(payload))
        # Other processes see all of the file or none. `_trim` collects one that is left behind.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
            file.write(_digest(path, payload) + payload)
        os.replace(file.name, path)


def _path(graph: Graph, backend: Backend) -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("XLITE_CACHE_DIR", os.path.join(home, "torch_xlite"))
    if not folder or not all(signature.portable for signature in graph.signatures):
        return None
    key = hashlib.sha256(_environment(backend))
    key.update(repr((_compat.optimization_settings(), sorted(modes.disabled))).encode())
    key.update(b"".join([signature.digest for signature in graph.signatures]))
    key.update(repr((graph.slots, graph.dead)).encode())
    stored = {value: repr(value) for value in set(graph.stored)}
    key.update("".join(map(stored.__getitem__, graph.stored)).encode())
    return Path(folder, key.hexdigest() + _SUFFIX)


@functools.cache
def _environment(backend: Backend) -> bytes:
    """A digest of what a program depends on and a process cannot change."""
    versions = torch.__version__, jax.__version__, jaxlib.__version__
    hardware = backend.fingerprint()
    digest = hashlib.sha256(repr((versions, hardware, os.environ.get("XLA_FLAGS"))).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def _digest(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _trim(folder: Path, room: int) -> None:
    """Delete the least recently used programs beyond the bounds."""
    files = []
    for entry in os.scandir(folder):
        if entry.name.endswith(_SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for count, (_, size, path) in enumerate(sorted(files, reverse=True), start=1):
        room -= size
        if room < 0 or count >= MAX_FILES:
            Path(path).unlink(missing_ok=True)
