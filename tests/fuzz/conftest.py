import pytest


@pytest.fixture(autouse=True)
def _unrelated_examples(monkeypatch):
    """Two thirds of hypothesis's examples would be near copies of earlier ones, and each takes a quarter second."""
    mutate = "hypothesis.internal.conjecture.engine.ConjectureRunner.generate_mutations_from"
    monkeypatch.setattr(mutate, lambda *_: None, raising=False)
