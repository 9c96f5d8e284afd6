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
    # A pipe or a device, such as /dev/stdout, has to be written to and not replaced.
    is_stream = given.exists() and not given.is_file()
    target = given if is_stream else given.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(given))
    try:
        scratch = TemporaryDirectory(prefix=".ppmix-", dir=None if is_stream else target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(given.parent)) from None
    with scratch as folder:
        draft = Path(folder, given.name)
        yield draft
        with draft.open("rb+") as written:
            if is_stream:
                with target.open("wb") as stream:
                    shutil.copyfileobj(written, stream)
                return
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
