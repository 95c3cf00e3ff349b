"""PEFT, which reads adapters and does its own arithmetic on the CPU, unless a device is named.

It would take the accelerator for these whatever the model's device, and has no setting against
that. A program for the CPU would then get xlite tensors. A model on xlite copies what it needs.
"""

import functools
import sys

from torch_xlite.integrations.imports import after_import


def install() -> None:
    after_import("peft", _infer_cpu)


def _infer_cpu() -> None:
    infer = sys.modules["peft.utils.other"].infer_device

    @functools.wraps(infer)
    def infer_device() -> str:
        return "cpu" if (kind := infer()) == "xlite" else kind

    for name, module in list(sys.modules.items()):
        if name.startswith("peft.") and vars(module).get("infer_device") is infer:
            vars(module)["infer_device"] = infer_device
