"""The ways to run a workload that a user could pick, each tuned as far as its settings go."""

import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

EVERY_KIND = ("inference", "training", "decoding", "numerical")


def exported(session_of: Callable[[str], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """A module runs through ONNX, which it is exported to at its first call."""

    def wrap(model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        sessions = []

        def call(x: torch.Tensor) -> torch.Tensor:
            if not sessions:
                with tempfile.TemporaryDirectory() as folder:
                    torch.onnx.export(model, (x,), path := f"{folder}/model.onnx", dynamo=False)
                    sessions.append(session_of(path))
            return torch.from_numpy(sessions[0](x.numpy()))

        return call

    return wrap


def onnx_runtime(path: str) -> Callable[[Any], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def openvino(path: str) -> Callable[[Any], Any]:
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: model(x)[0]


class Peer(NamedTuple):
    title: str
    module: str = "torch"
    """It takes part if this is installed."""
    tuned: bool = True
    compiled: Callable[[Any], Any] = lambda function: function
    kinds: tuple[str, ...] = EVERY_KIND
    bfloat16: bool = True


PEERS = {
    "xlite": Peer("xlite", "torch_xlite", tuned=False),
    "eager": Peer("Eager", tuned=False),
    "tuned": Peer("Tuned"),
    # The default `generate` would compile again for each length.
    "inductor": Peer(
        "Inductor", compiled=torch.compile, kinds=("inference", "training", "numerical")
    ),
    "onnxruntime": Peer(
        "ONNX Runtime", "onnxruntime", True, exported(onnx_runtime), ("inference",), False
    ),
    "openvino": Peer("OpenVINO", "openvino", True, exported(openvino), ("inference",), False),
}


@functools.cache
def tuning(folder: str) -> dict[str, str]:
    """An environment that puts MKL on its path for Intel, keeps freed memory, freezes weights."""
    source = "int mkl_serv_intel_cpu_true() { return 1; } int mkl_serv_intel_cpu() { return 1; }"
    library = Path(folder, "intel.so")
    subprocess.run(["cc", "-shared", "-xc", "-o", library, "-"], input=source.encode(), check=True)
    memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    return {"LD_PRELOAD": str(library), **memory, "TORCHINDUCTOR_FREEZING": "1"}
