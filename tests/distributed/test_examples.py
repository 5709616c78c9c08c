"""The torchrun examples, each on two processes on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

from distributed.ranks import LOOPBACK
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]


def torchrun(script, *arguments):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, ROOT / "examples" / script, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_data_parallel_learns_the_digits():
    output = torchrun("data_parallel.py", "--epochs=3", "--budget=100MiB")
    (accuracy,) = re.findall(r"held-out digits: ([\d.]+)%", output)
    assert float(accuracy) > 80


def test_the_partitioned_mlp_learns_and_saves_whole_weights(tmp_path):
    output = torchrun("partitioned_mlp.py", "--width=257", f"--checkpoint={tmp_path / 'saved'}")
    (first, last), other = re.findall(r"loss ([\d.]+) to ([\d.]+)", output)
    assert other == (first, last) and float(last) < 0.8 * float(first)
    assert load_file(tmp_path / "saved")["fully_connected1.weight"].shape == (257, 257)
