import pytest


@pytest.fixture
def fine_tiles(fine_tiles, monkeypatch):
    """Some of the generated convolutions are wide enough for Winograd's algorithm, and the others not."""
    for limit, value in {"_MIN_CHANNELS": 4, "_MIN_PATCHES": 8, "_MIN_PRODUCTS": 1}.items():
        monkeypatch.setattr(f"nntorch.ops.winograd.{limit}", value)


@pytest.fixture(autouse=True)
def _unrelated_examples(monkeypatch):
    """Two thirds of hypothesis's examples would be near copies of earlier ones, and each takes a quarter second."""
    mutate = "hypothesis.internal.conjecture.engine.ConjectureRunner.generate_mutations_from"
    monkeypatch.setattr(mutate, lambda *_: None, raising=False)
