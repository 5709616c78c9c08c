"""Show a plan: in the terminal, as a page, as a picture, or as a graph of nodes."""

from collections.abc import Callable
from importlib import import_module
from os import PathLike
from pathlib import Path

from planner.plan import Plan

Writer = Callable[[Plan, Path, str], None]

#: Suffix to the module whose `write` makes it. Modules load on use, since drawing libraries are slow to import.
FORMATS = {
    ".html": "planner.report.page",
    ".svg": "planner.report.picture",
    ".png": "planner.report.picture",
    ".dot": "planner.report.dot",
    ".json": "planner.planfile",
}


def writer(path: Path) -> Writer:
    """The function that writes `path`. Call it early to refuse a bad name before any long work."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot write {str(path)!r}: the name must end in one of {', '.join(FORMATS)}.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {str(path)!r}: there is no folder {str(path.parent)!r}.")
    return import_module(FORMATS[path.suffix.lower()]).write


def save(plan: Plan, path: str | PathLike[str], *, title: str = "Memory plan") -> None:
    writer(Path(path))(plan, Path(path), title)
