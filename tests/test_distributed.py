"""torch.distributed, with two real processes on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

TESTS = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}


def test_two_ranks_agree_with_one_process(tmp_path):
    """Starting a rank takes seconds, so one pair runs every case in distributed_rank.py."""
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, TESTS / "distributed_rank.py", str(rank), tmp_path]
            with log.open("w") as file:
                environment = {**os.environ, **LOOPBACK}
                ranks.append(subprocess.Popen(command, env=environment, stderr=file))
        codes = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    assert logs[0].read_text().count("Nothing waited for an asynchronous receive") == 1


def torchrun(*command):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *command, **LOOPBACK
    )


@pytest.mark.slow
@pytest.mark.parametrize("library", ["accelerate", "trainer", "lightning"])
def test_a_library_trains_on_two_ranks(library, tmp_path):
    assert torchrun(TESTS / "library_rank.py", library, tmp_path).count("agrees") == 2


def test_the_example_runs_under_torchrun():
    printed = torchrun(TESTS.parent / "examples" / "data_parallel.py")
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 10
