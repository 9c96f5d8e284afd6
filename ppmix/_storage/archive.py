"""The file: `fit.json`, and the arrays that it refers to by number, as `0.npy`, `1.npy`, ..."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np

from ppmix._storage import format_1
from ppmix._storage.encoding import UnknownFamilyError, decode, encode
from ppmix._util.atomic import replacing
from ppmix._util.version import __version__

FORMAT = 4
PathLike = str | os.PathLike[str]

# What a file that was cut, altered or made by something else can raise on the way.
_DAMAGE = (
    BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    MemoryError,
)


def write(path: PathLike, content: dict[str, Any]) -> None:
    arrays: list[np.ndarray] = []
    document = {"ppmix": __version__, "format": FORMAT, "content": encode(content, arrays)}
    with replacing(path) as draft, ZipFile(draft, "w") as archive:
        # A bare ZipInfo has no date, so the same fit gives the same bytes.
        archive.writestr(ZipInfo("fit.json"), json.dumps(document, allow_nan=False))
        for number, array in enumerate(arrays):
            with archive.open(ZipInfo(f"{number}.npy"), "w") as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def read(path: PathLike) -> dict[str, Any]:
    with open(path, "rb") as file:
        with refusing_damage(path):
            archive = ZipFile(file)
            if any(entry.compress_type for entry in archive.infolist()):
                raise ValueError("its entries are compressed")  # they could unpack to any size
            document = json.loads(archive.read("fit.json"))
            is_newer = document["format"] > FORMAT
            release = document["ppmix"]
        if is_newer:
            raise ValueError(
                f"{path} has format {document['format']}, from ppmix {release}, but ppmix "
                f"{__version__} reads formats up to {FORMAT}. Upgrade ppmix."
            )

        def array(number: int) -> np.ndarray:
            with archive.open(f"{number}.npy") as entry:
                values = np.lib.format.read_array(entry, allow_pickle=False)
            values.flags.writeable = False
            return values

        with refusing_damage(path):
            if document["format"] == 1:
                return format_1.upgraded(decode(document["content"], array, format_1.RECORDS))
            return decode(document["content"], array, {})


@contextmanager
def refusing_damage(path: PathLike) -> Iterator[None]:
    try:
        yield
    except UnknownFamilyError:
        raise
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is not a saved fit, or is cut short or damaged ({error!s:.100}). "
            "Write one with fit.save(path), or ppmix fit --save."
        ) from error
