"""Segment an image, and draw the boundaries over it."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from ppmix.cli.options import add_model_arguments, check_format, chosen_model, drafts

_DRAWING_FORMATS = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_LABEL_FORMATS = (".npy", ".png", ".tif", ".tiff")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE", help="such as PNG, JPEG or TIFF")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="PICTURE",
        help="write the image with its boundaries: .png, .jpg or .tif",
    )
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="write each pixel's segment: .npy, or a 16-bit .png or .tif",
    )
    parser.add_argument(
        "--protocol",
        choices=("regions", "paper"),
        default="regions",
        help="regions (the default) are connected; paper gives each pixel its likeliest component",
    )
    parser.add_argument(
        "--detail", type=float, default=1.0, help="above 1 keeps more regions, below 1 fewer"
    )
    parser.add_argument(
        "--max-components",
        type=int,
        default=10,
        metavar="K",
        help="to start from; the default is 10",
    )
    add_model_arguments(parser)


def run(arguments: Namespace) -> None:
    check_format("--output", arguments.output, _DRAWING_FORMATS)
    check_format("--labels", arguments.labels, _LABEL_FORMATS)
    import numpy as np

    from ppmix.image import draw_boundaries, segment
    from ppmix.image.picture import as_picture, write_image

    with drafts([arguments.output, arguments.labels], [arguments.image]) as (drawing, label_file):
        with _quiet_on_failure():
            picture = as_picture(arguments.image)
        labels = segment(
            picture,
            chosen_model(arguments),
            arguments.objective,
            protocol=arguments.protocol,
            detail=arguments.detail,
            max_components=arguments.max_components,
            seed=arguments.seed,
        )
        if drawing:
            write_image(drawing, draw_boundaries(picture, labels))
        if label_file and label_file.suffix.lower() == ".npy":
            with label_file.open("wb") as file:
                np.save(file, labels)
        elif label_file:
            write_image(label_file, labels.astype(np.uint16))

    shares = np.bincount(labels.ravel()) / labels.size
    height, width = labels.shape
    noun = "segment" if len(shares) == 1 else "segments"
    print(f"{len(shares)} {noun} in {width} x {height} pixels")
    print("Largest:", ", ".join(f"{share:.1%}" for share in shares[:10]))
    if not (drawing or label_file):
        print("Nothing was written: -o PICTURE draws the boundaries, and --labels FILE keeps them.")


@contextmanager
def _quiet_on_failure() -> Iterator[None]:
    """Hold back standard error until the block succeeds. libtiff writes to it from C."""
    with TemporaryFile("w+", errors="replace") as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
        captured.seek(0)
        sys.stderr.write(captured.read())
