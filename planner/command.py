"""The planner's own command, which packs and draws a CSV of buffers, and what it shares with other commands."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from planner import report
from planner.packing import Buffer, height, lower_bound, pack
from planner.packing.csvfile import read_buffers, write_buffers
from planner.plan import Plan
from planner.records import Op, Placement, Tensor

#: The exit status for input that cannot be used. Typer gives the same for a bad option.
BAD_INPUT = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def refusing(*more: type[Exception]) -> Iterator[None]:
    """End the command with one message, and no traceback, on errors that are the input's fault."""
    expected: tuple[type[Exception], ...] = (ValueError, OSError, *more)
    try:
        yield
    except expected as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(BAD_INPUT) from None


@app.command()
def pack_file(
    file: Annotated[Path, typer.Argument(help="A CSV with the columns id,lower,upper,size; upper is exclusive.")],
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="Write offsets (.csv), a drawing (.html, .svg, .png) or a plan (.json)."),
    ] = None,
    alignment: Annotated[int, typer.Option(min=1, help="Every offset is a multiple of this.")] = 1,
    time_limit: Annotated[float | None, typer.Option(min=0, help="Search for up to this many seconds.")] = None,
) -> None:
    """Give each buffer an offset, so that no two that are alive together overlap."""
    with refusing():
        tables = [path for path in output or () if path.suffix.lower() == ".csv"]
        drawings = {path: report.writer(path) for path in output or () if path not in tables}
        buffers = read_buffers(file)
        offsets = pack(buffers, alignment=alignment, time_limit=time_limit)
        top, bound = height(buffers, offsets), lower_bound(buffers, alignment=alignment)
        ratio = max(top / bound, 1) if bound else 1
        typer.echo(f"{len(buffers):,} buffers in {top:,} bytes: {ratio:.4f} times the lower bound of {bound:,}.")
        for path in tables:
            write_buffers(path, buffers, offsets)
        for path, write in drawings.items():
            write(as_plan(buffers, offsets, bound), path, file.name)


def as_plan(buffers: Sequence[Buffer], offsets: Mapping[str, int], bound: int) -> Plan:
    """Each distinct time becomes one step, because a file's times may be billions apart."""
    buffers = [b for b in buffers if b.start < b.stop]
    times = sorted({time for b in buffers for time in (b.start, b.stop)})
    step = {time: index for index, time in enumerate(times)}
    placed = {b.name: Placement(offsets[b.name], step[b.start], step[b.stop]) for b in buffers}
    return Plan(
        steps=tuple(Op(f"time {time}") for time in times[:-1]),
        tensors={b.name: Tensor(b.name, (b.nbytes,), "uint8", placements=(placed[b.name],)) for b in buffers},
        arena_bytes=max(height(buffers, offsets), bound),
        lower_bound_bytes=bound,
    )
