"""FlexAttention's masks, which stay on the CPU unless a device is named.

PyTorch would make them on the accelerator, but FlexAttention does not run on xlite, so that could
only break a program for the CPU.
"""

import sys

from torch_xlite.integrations.imports import after_import

_MODULE = "torch.nn.attention.flex_attention"


def install() -> None:
    after_import(_MODULE, _default_to_cpu)


def _default_to_cpu() -> None:
    # Changing the functions themselves also reaches those who have imported them already.
    for name in ("create_mask", "create_block_mask"):
        function = getattr(sys.modules[_MODULE], name)
        code, defaults = function.__code__, function.__defaults__
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        function.__defaults__ = tuple(
            "cpu" if name == "device" and value is None else value
            for name, value in zip(names, defaults)
        )
