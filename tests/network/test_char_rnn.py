import runpy
from pathlib import Path


def test_the_example_learns_a_text_and_writes_it(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "char_rnn.py"))
    # After "l" come two different letters, so the state has to carry the position.
    (tmp_path / "text").write_text("hello " * 50)
    example["main"](tmp_path / "text", steps=150, length=6, units=16, batch_size=12, learning_rate=0.03)
    assert "hello hello hello " in capsys.readouterr().out
