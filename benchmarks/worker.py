"""One workload on one peer. It reports the result of its third step, then times bursts as asked."""

import importlib
import json
import os
import sys
import time

import torch
from peers import PEERS
from timing import burst, peak_mib
from workloads import WORKLOADS, Setting


def main(peer_name: str, name: str, size: str, dtype: str, peer_device: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    peer, ours = PEERS[peer_name], peer_name == "xlite"
    importlib.import_module(peer.module)
    device = "xlite" if ours else peer_device
    setting = Setting(
        device, size == "large", peer.compiled, dtype == "bfloat16", peer.tuned or None
    )
    torch.manual_seed(0)
    step, start = WORKLOADS[name].make(setting), time.perf_counter()

    def reply(**figures: object) -> None:
        fallbacks = torch.xlite.metrics().fallbacks.total() if ours else 0
        print(json.dumps(figures | {"memory": peak_mib(), "fallbacks": fallbacks}), file=replies)

    reply(result=[step() for _ in range(3)][-1], start=time.perf_counter() - start)
    for line in sys.stdin:
        times = burst(step, float(line))
        if ours:  # The last step's update may still be running.
            start = time.perf_counter()
            torch.xlite.synchronize()
            times[-1] += time.perf_counter() - start
        reply(times=times)


if __name__ == "__main__":
    main(*sys.argv[1:])
