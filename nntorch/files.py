"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path to write. Once the block has finished, that file takes the place of `path`."""
    target = Path(path).resolve()
    # One fixed name, so that the next write clears what a killed process left.
    partial = target.with_name(f"{target.name}.partial")
    try:
        # safetensors would make a file that only its owner can read, whatever the umask.
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        message = f"Could not write {path}: {error.strerror}. Any earlier file there is unchanged."
        raise OSError(error.errno, message) from error
    finally:
        partial.unlink(missing_ok=True)
