"""Every change that importing xlite makes to PyTorch or another library, and why no hook serves.

Each is a module here, and docs/libraries.md names them all. Nothing else may patch a library.
"""

from torch_xlite.integrations import (
    accelerate,
    data_parallel,
    distributed,
    dlpack,
    dynamo,
    flex_attention,
    huggingface,
    jagged,
    jax_collector,
    lightning_trainer,
    peft,
    rng_prims,
    safetensors,
    serialization,
    torchao,
    trainer,
)

PATCHES = {
    rng_prims: "The RNG prims choose a device from a fixed list before any kernel is asked.",
    dlpack: "The exporters would hand out a slot's address, and ask the backend nothing.",
    dynamo: "Inductor is the default compiler, and cannot write kernels for xlite.",
    distributed: "Gloo has a fixed list of devices.",
    data_parallel: "DataParallel would move any module to the accelerator, and then need CUDA.",
    flex_attention: "It has a fixed list of devices, and would make a CPU program's masks on ours.",
    jagged: "Attention on jagged tensors has a fixed list of kernels.",
    serialization: "These methods of a storage reach it by address.",
    safetensors: "Its reader has a fixed list of devices.",
    huggingface: "The search for hub kernels raises for a device that is not on its list.",
    trainer: "Trainer has a fixed list of devices, for its batches, bfloat16 and generators.",
    accelerate: "Accelerate has a fixed list of the devices for which it forms a process group.",
    lightning_trainer: "Lightning takes any accelerator but its own for the CPU, or for CUDA.",
    torchao: "Its products copy a weight as floats, and cannot be replaced for one device alone.",
    peft: "PEFT would load adapters onto the accelerator, even for a model on the CPU.",
    jax_collector: "JAX's callback of the garbage collector swallows Ctrl-C.",
}
