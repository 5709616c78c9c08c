"""Generated torch programs against plain PyTorch. For a long run: NNTORCH_FUZZ=10000 pytest tests/fuzz"""

import pytest
import torch
from fuzz import programs
from fuzz.trials import assert_trains_alike, examples, tallied, trainings
from hypothesis import assume, given

from nntorch import BudgetError


@tallied
def check(folder, lines, given_input, training, dtype=torch.float64):
    shape, layout = given_input

    def make_batches(count):
        torch.default_generator.manual_seed(0)
        return [[programs.LAYOUTS[layout](torch.randn(shape, dtype=dtype))] for _ in range(count)]

    try:
        assert_trains_alike(programs.runnable(lines, *make_batches(1)[0]), make_batches, training, folder)
    except BudgetError:
        # The budget comes from the first batch, and a later one may take a branch that needs more.
        assume(all(name != "steered" for name, _ in lines))
        raise


@pytest.mark.usefixtures("fine_tiles")
@examples(50)
@given(programs.lines, programs.inputs, trainings)
def test_in_tiles(tmp_path, lines, given_input, training):
    check(tmp_path, lines, given_input, training)


@pytest.mark.usefixtures("fine_tiles")
@examples(15)
@given(programs.lines, programs.inputs, trainings)
def test_in_float32(tmp_path, lines, given_input, training):
    check(tmp_path, lines, given_input, training, torch.float32)


@examples(15)
@given(programs.lines, programs.inputs, trainings)
def test_whole(tmp_path, lines, given_input, training):
    check(tmp_path, lines, given_input, training)
