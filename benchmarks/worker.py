"""One workload on one backend. It reports its first result, then times bursts as asked."""

import importlib
import json
import os
import sys
import time

import torch
from timing import burst, peak_mib
from workloads import WORKLOADS, Setting

# The module that registers the backend, and its device.
BACKENDS = {
    "eager": ("torch", "cpu"),
    "inductor": ("torch", "cpu"),
    "xlite": ("torch_xlite", "xlite"),
    "torch_xla": ("torch_xla", "xla"),
}


def main(backend: str, name: str, size: str, dtype: str, peer_device: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a backend prints must not pass for a reply.
    module, device = BACKENDS[backend]
    library = importlib.import_module(module)
    importlib.import_module("torch._dynamo")  # Any optimizer would, inside the timed part.
    compiled = torch.compile if backend == "inductor" else lambda function: function
    device = peer_device if device == "cpu" else device
    setting = Setting(device, size == "large", compiled, dtype == "bfloat16")

    imports, start = peak_mib(), time.perf_counter()
    torch.manual_seed(0)
    step = plain_step = WORKLOADS[name].make(setting)
    if backend == "torch_xla":
        step = lambda: (plain_step(), library.sync(wait=True))[0]  # noqa: E731

    def reply(**figures: object) -> None:
        if backend == "xlite":
            metrics = torch.xlite.metrics()
            figures |= {"compiles": metrics.compiles, "fallbacks": sum(metrics.fallbacks.values())}
        print(json.dumps(figures | {"memory": peak_mib() - imports}), file=replies)

    reply(result=step(), first=time.perf_counter() - start)
    for line in sys.stdin:
        times = burst(step, float(line))
        if backend == "xlite":  # The last step's update may still be running.
            start = time.perf_counter()
            torch.xlite.synchronize()
            times[-1] += time.perf_counter() - start
        reply(times=times)


if __name__ == "__main__":
    main(*sys.argv[1:])
