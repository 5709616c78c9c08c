"""Buffers as CSV in MiniMalloc's format: `id,lower,upper,size`, with `upper` exclusive."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from planner.packing.problem import Buffer

COLUMNS = ("id", "lower", "upper", "size")
MAX_BUFFERS = 500_000
MAX_FILE_BYTES = 64 * 2**20


def read_buffers(path: Path) -> list[Buffer]:
    """Commas, semicolons or tabs part the columns, in any order. Other columns and empty rows are ignored."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES or data.count(b"\n") > MAX_BUFFERS + 1:
        raise ValueError(f"{path} is past the limit of {MAX_BUFFERS:,} rows or {MAX_FILE_BYTES >> 20} MiB.")
    try:
        text = data.decode("utf-8-sig")
        delimiter = next((character for character in text if character in ",;\t"), ",")
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not CSV text in UTF-8: {error}.") from None
    first = rows[0][1] if rows else []
    header = [cell.lower() for cell in first]
    if any(header.count(column) != 1 for column in COLUMNS):
        raise ValueError(
            f"{path} must begin with the columns {','.join(COLUMNS)}, each once, "
            f"but it begins with {','.join(first)[:80]!r}."
        )
    return [_buffer(header, cells, f"{path}, line {line}") for line, cells in rows[1:]]


def _buffer(header: list[str], cells: list[str], where: str) -> Buffer:
    if any(cells[len(header) :]):
        raise ValueError(f"{where} has {len(cells)} cells, but the header has {len(header)}.")
    row = dict(zip(header, cells, strict=False))
    numbers = {}
    for column in COLUMNS[1:]:
        try:
            numbers[column] = int(row.get(column, ""))
        except ValueError:
            raise ValueError(f"{where}: {column} is {row.get(column, '')[:40]!r}, not a whole number.") from None
    if not row.get("id"):
        raise ValueError(f"{where} has no id.")
    return Buffer(row["id"], numbers["size"], numbers["lower"], numbers["upper"])


def write_buffers(path: Path, buffers: Iterable[Buffer], offsets: Mapping[str, int]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow((*COLUMNS, "offset"))
        writer.writerows((b.name, b.start, b.stop, b.nbytes, offsets[b.name]) for b in buffers)
