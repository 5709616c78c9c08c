from pathlib import Path

from nntorch.layers.reference import reference


def test_the_layer_reference_is_current():
    written = (Path(__file__).parents[2] / "docs" / "layers.md").read_text()
    assert written == reference() + "\n", "Run: python -m nntorch.layers.reference > docs/layers.md"
