import pytest

from nntorch.compiled import programs


@pytest.fixture(params=["cloned", "handed over"])
def either_size(request, monkeypatch):
    """The models of these tests are tiny, and larger ones give their results to the user in another way."""
    if request.param == "handed over":
        monkeypatch.setattr(programs, "_TINY_BYTES", -1)
