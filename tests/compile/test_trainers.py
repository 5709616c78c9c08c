"""The examples give the numbers that they give without their one line."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("example", "library", "loss", "length"),
    [("hf_trainer.py", "accelerate", "eval_loss", 4), ("lightning_trainer.py", "lightning", "loss", 2)],
)
def test_one_changed_line(example, library, loss, length):
    pytest.importorskip(library)
    main = runpy.run_path(str(EXAMPLES / example))["main"]
    planned, plain = main(True, length), main(False, length)
    assert planned["plan"] is not None
    assert planned[loss] == pytest.approx(plain[loss], rel=1e-4)
