"""nntrainer's dialect of INI: a file as sections of keys and values."""

import configparser
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nntorch.errors import GraphError
from nntorch.layers.properties import PropertyError, log

#: Far more than the largest network needs, and small enough to refuse a weight or data file at once.
MAX_FILE_BYTES = 32 << 20
#: Their values keep the spaces and brackets that are dropped from all others.
PATH_KEYS = {"path", "save_path", "save_best_path", "fsu_path", "backbone", "traindata", "validdata", "testdata"}
#: Everything before a comment. A quoted value may hold the comment characters.
_CONTENT = re.compile(r"""[^#;=]*=\s*(?:"[^"]*"|'[^']*')[^#;]*|[^#;]*""")


class IniError(GraphError):
    """An INI file is wrong. The message names the file, and the section and key or the line."""


@dataclass(frozen=True)
class Section:
    file: Path
    name: str
    values: dict[str, str]
    #: The line of its first header.
    line: int

    def __str__(self) -> str:
        return f"{self.file}, section [{self.name}]"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this section in any error about a property."""
        try:
            yield
        except PropertyError as error:
            raise IniError(f"{self}: {error}") from None

    def ignore(self, key: str, reason: str) -> None:
        if self.values.pop(key, None) is not None:
            log.warning("%s: %s has no effect, as in nntrainer: %s.", self, key, reason)


def _lines(text: str) -> Iterator[str]:
    """One line for each of the file's, without what configparser would read differently from nntrainer."""
    begun = ""
    for line in text.split("\n"):
        content = _CONTENT.match(line)
        assert content is not None
        line, begun = begun + content[0].strip(), ""
        if line.endswith("\\"):
            line, begun = "", line[:-1]
        yield "".join(line.lower().split()) if line.startswith("[") else line
    yield begun


def _value(key: str, text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text if key in PATH_KEYS else re.sub(r"[\s\[\]]", "", text)


def read_sections(path: Path) -> dict[str, Section]:
    """By name, in the order of the file. Names and keys are in lower case."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise IniError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for an INI file.")
    # Bytes that are not UTF-8 do no harm in a comment, and pass through to the file system in a path.
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise IniError(f"{path} holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    parser = configparser.RawConfigParser(delimiters="=", strict=False, default_section="\0")
    parser.SECTCRE = re.compile(r"\[(?P<header>[^\]]*)\]$")  # type: ignore[misc]
    lines = list(_lines(text))
    try:
        parser.read_file(lines, str(path))
    except configparser.ParsingError as error:
        number = error.lineno if isinstance(error, configparser.MissingSectionHeaderError) else error.errors[0][0]
        line = text.split("\n")[number - 1 : number]
        raise IniError(
            f"{path}, line {number}: found {''.join(line).strip()[:80]!r}, but needed a [section], "
            "or a key = value inside one."
        ) from None
    headers = {line[1:-1]: number for number, line in reversed(list(enumerate(lines, 1))) if line.startswith("[")}
    sections = {
        name: Section(path, name, {key: _value(key, value) for key, value in parser.items(name)}, headers[name])
        for name in parser.sections()
    }
    for section in sections.values():
        for key, value in section.values.items():
            if not value:
                raise IniError(f"{section}: {key} has no value. Give it one, or remove the line.")
    return sections
