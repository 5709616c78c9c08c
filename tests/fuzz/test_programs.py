"""Generated torch programs against plain PyTorch. For a long run: NNTORCH_FUZZ=10000 pytest tests/fuzz"""

import pytest
import torch
from fuzz import programs
from fuzz.trials import assert_trains_alike, examples, tallied, trainings
from hypothesis import given


@tallied
def check(folder, lines, given_input, training, dtype=torch.float64):
    shape, layout = given_input

    def make_batches(count):
        torch.default_generator.manual_seed(0)
        return [[programs.LAYOUTS[layout](torch.randn(shape, dtype=dtype))] for _ in range(count)]

    assert_trains_alike(programs.runnable(lines, *make_batches(1)[0]), make_batches, training, folder)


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
