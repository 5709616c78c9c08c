import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.skipif(not find_spec("expecttest"), reason="torch's samples need expecttest")
def test_torchs_own_samples_of_the_ops_that_have_kernels_train_as_in_pytorch():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS.parent, TESTS)))}
    run = subprocess.run([sys.executable, "-m", "fuzz.samples"], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
