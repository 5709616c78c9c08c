import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from planner import Buffer, Plan
from planner.command import app
from planner.packing.csvfile import MAX_BUFFERS, read_buffers

CLEAN = "id,lower,upper,size\na,0,3000000000,4\nb,3000000000,9000000000,4\nc,0,9000000000,2\n"
BUFFERS = [Buffer("a", 4, 0, 3 * 10**9), Buffer("b", 4, 3 * 10**9, 9 * 10**9), Buffer("c", 2, 0, 9 * 10**9)]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "in.csv").write_text(CLEAN)
    return tmp_path / "in.csv"


def test_command_writes_offsets_and_the_same_plan(file, tmp_path):
    names = ["out.csv", "out.json", "out.html"]
    result = CliRunner().invoke(app, [str(file), *(f"-o{tmp_path / name}" for name in names)])
    assert result.output == "3 buffers in 6 bytes: 1.0000 times the lower bound of 6.\n"
    offsets = {row["id"]: int(row["offset"]) for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())}
    assert offsets in ({"a": 0, "b": 0, "c": 4}, {"a": 2, "b": 2, "c": 0})
    plan = Plan.load(tmp_path / "out.json")
    assert {name: tensor.placements[0].offset for name, tensor in plan.tensors.items()} == offsets
    assert plan.live_bytes == [6, 6]
    assert read_buffers(tmp_path / "out.csv") == BUFFERS


def test_command_runs_without_torch_or_drawing_libraries(file):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "planner", file], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "planner.packing" in imported and done.returncode == 0
    assert not imported & {"torch", "nntorch", "matplotlib"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("id", "ID"),
        "\n" + CLEAN.replace("\n", ",\n") + ",,,,\n\n",
        'size,note,id,upper,lower\n4,"x, y",a,3000000000,0\n4,,b,9000000000,3000000000\n"2",,c,9000000000,0',
    ],
)
def test_files_as_spreadsheets_save_them_read_like_a_clean_one(file, text):
    file.write_bytes(text.encode())
    assert read_buffers(file) == BUFFERS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace(",", "|").encode(), "each once, but it begins with 'id|lower|upper|size'"),
        (CLEAN.encode("utf-16"), "not CSV text in UTF-8"),
        (b"", "must begin with the columns"),
        (CLEAN.encode() + b"d,0,1,1.5\n", "line 5: size is '1.5', not a whole number"),
        (CLEAN.encode() + b"d,0,1,1,024\n", "line 5 has 5 cells"),
        (CLEAN.encode() + b"d,0\n", "line 5: upper is ''"),
        (CLEAN.encode() + b"a,0,1,1\n", "2 buffers are named 'a'"),
        (b"\n" * (MAX_BUFFERS + 2), "past the limit of 500,000 rows"),
    ],
    ids=range(8),
)
def test_bad_files_get_a_message_that_names_the_cause(file, data, message):
    file.write_bytes(data)
    result = CliRunner().invoke(app, [str(file)])
    assert result.exit_code == 2
    assert message in result.output


def test_the_manuals_examples_print_what_it_says(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "planner.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert len(examples) == 2
    for code, output in examples:
        exec(code, {})
        assert capsys.readouterr().out == output
