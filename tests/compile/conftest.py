import pytest
from compile import scripts

from nntorch.compiled import programs


@pytest.fixture(params=["cloned", "handed over"])
def either_size(request, monkeypatch):
    """The models of these tests are tiny, and larger ones give their results to the user in another way."""
    if request.param == "handed over":
        monkeypatch.setattr(programs, "_TINY_BYTES", -1)


@pytest.fixture
def either_device(device, monkeypatch):
    """The models and batches of `scripts` are made on the device."""
    monkeypatch.setattr(scripts, "DEVICE", device)
