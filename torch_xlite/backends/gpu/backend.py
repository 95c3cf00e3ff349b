"""A CUDA device. XLA's pipeline for it needs the passes that the other backends turn off."""

from typing import Any

from torch_xlite.backends.gpu.exact import Exact
from torch_xlite.backends.gpu.kernels import kernels, with_cudnn_attention
from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program


class GpuBackend(Backend):
    kernels = with_cudnn_attention
    rounding = Exact

    def __init__(self, index: int, device: Any) -> None:
        super().__init__(index, device)
        self.copies_uploads = device.platform != "cpu"
        if float(getattr(device, "compute_capability", 0)) < 8:
            self.kernels = kernels

    def options(self, program: Program) -> dict[str, Any]:
        return {
            "xla_allow_excess_precision": False,
            "xla_gpu_enable_fast_min_max": False,
            # Products go to cuBLAS, as in PyTorch. XLA cannot tile all that it fuses for Triton.
            "xla_gpu_enable_triton_gemm": False,
            "xla_gpu_deterministic_ops": program.deterministic,
        }
