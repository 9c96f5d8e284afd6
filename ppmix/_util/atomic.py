"""Write a file whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a draft to write, with the same name, which takes the place of `path` on success."""
    given = Path(path)
    if given.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", str(given))
    descriptor = _descriptor(given)
    # A pipe or a device has to be written to and not replaced, as has a file behind /dev/stdout.
    if descriptor is not None or (given.exists() and not given.is_file()):
        with TemporaryDirectory(prefix="ppmix-") as folder:
            draft = Path(folder, given.name)
            yield draft
            # To open /dev/stdout anew would empty a file that the shell has opened with >>.
            sink = given if descriptor is None else os.dup(descriptor)
            with open(sink, "wb") as stream, draft.open("rb") as written:
                shutil.copyfileobj(written, stream)
        return
    target = given.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(given))
    try:
        scratch = TemporaryDirectory(prefix=".ppmix-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(given.parent)) from None
    with scratch as folder:
        draft = Path(folder, given.name)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _descriptor(path: Path) -> int | None:
    """The open file that a path stands for, as /dev/stdout stands for /dev/fd/1."""
    if not path.exists():
        return None
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None
