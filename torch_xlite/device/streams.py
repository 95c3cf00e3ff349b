"""Streams and events. A device runs its ops in the order of the calls, so a stream is a label."""

import contextlib
from typing import Any

import torch

from torch_xlite.device.devices import DeviceLike, index_of

# PyTorch's own classes serve, since xlite is the accelerator.
Stream = torch.Stream
Event = torch.Event


def current_stream(device: DeviceLike = None) -> Stream:
    """The stream that is selected for the device on this thread."""
    return torch.accelerator.current_stream(index_of(device))


def default_stream(device: DeviceLike = None) -> Stream:
    """The stream that every thread starts with."""
    now = current_stream(device)
    return Stream(stream_id=0, device_index=now.device_index, device_type=now.device_type)


def set_stream(stream: Stream | None) -> None:
    """Select the stream, and its device, on this thread. None does nothing."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    """A context manager within which the stream is selected. None does nothing."""
    return contextlib.nullcontext() if stream is None else stream
