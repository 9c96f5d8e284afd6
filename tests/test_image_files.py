"""The kinds of image that `segment` takes, and `ppmix segment`."""

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from skimage import io

import ppmix
from ppmix.cli import main
from ppmix.image import draw_boundaries
from ppmix.image.picture import as_picture

HALVES = np.tile(np.arange(50) >= 30, (40, 1)).astype(int)
RGB = np.array([[200, 40, 40], [90, 160, 250]], np.uint8)[HALVES]
GREY = np.array([60, 180], np.uint8)[HALVES]
ALPHA = np.array([255, 0], np.uint8)[HALVES]
GREY_RGB = np.dstack([GREY] * 3)
RED_ON_WHITE = np.where(HALVES[..., None], 255, RGB)


def palette_image():
    image = Image.fromarray(HALVES.astype(np.uint8))
    image.putpalette([200, 40, 40, 90, 160, 250])
    return image


def colours_of(image):
    return draw_boundaries(image, 0 * HALVES)


KINDS = {
    "grey": (GREY, GREY_RGB),
    "one channel": (GREY[..., None], GREY_RGB),
    "grey with alpha": (np.dstack([GREY, ALPHA]), np.where(HALVES[..., None], 255, GREY_RGB)),
    "rgba": (np.dstack([RGB, ALPHA]), RED_ON_WHITE),
    "palette": (palette_image(), RGB),
    "16-bit": (RGB.astype(np.uint16) * 257, RGB),
    "float": (RGB / 255, RGB),
    "float16": ((RGB / 255).astype(np.float16), RGB),
    "float to 255": (RGB.astype(np.float32), RGB),
    "float about 0": (2.0 * HALVES - 1, np.dstack([255 * HALVES] * 3)),
    "faint": (1e-9 * HALVES, np.dstack([255 * HALVES] * 3)),
    "bool": (HALVES == 1, np.dstack([255 * HALVES] * 3)),
    "lists": (RGB.tolist(), RGB),
}


@pytest.mark.parametrize(("image", "colours"), KINDS.values(), ids=KINDS)
def test_kinds_of_image(image, colours):
    np.testing.assert_array_equal(colours_of(image), colours)
    np.testing.assert_array_equal(ppmix.segment(image), HALVES)


FILES = {
    "palette.png": (palette_image().save, RGB),
    "palette.gif": (palette_image().save, RGB),
    "palette.tif": (palette_image().save, RGB),
    "transparent.png": (lambda path: palette_image().save(path, transparency=1), RED_ON_WHITE),
    "16-bit.png": (Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY_RGB),
    "16-bit.tif": (lambda path: io.imsave(path, RGB.astype(np.uint16) * 257), RGB),
    "float.tif": (lambda path: io.imsave(path, RGB / 255), RGB),
    "inks.tif": (Image.fromarray(RGB).convert("CMYK").save, RGB),
    "lzw.tif": (lambda path: Image.fromarray(RGB).save(path, compression="tiff_lzw"), RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_kinds_of_file(name, tmp_path):
    save, colours = FILES[name]
    save(tmp_path / name)
    np.testing.assert_array_equal(colours_of(str(tmp_path / name)), colours)


DEEP = np.random.default_rng(0).integers(2**16, size=(12, 20, 4), dtype=np.uint16)
COLOUR, OPACITY = DEEP[..., :3], DEEP[..., 3:]
PLANES = np.moveaxis(COLOUR, -1, 0)
STACK = np.stack([PLANES, PLANES // 2], axis=1)  # (channel, depth, H, W)


def tiff(pixels, photometric="rgb", **options):
    return lambda path: tifffile.imwrite(path, pixels, photometric=photometric, **options)


def png(pixels):
    return lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


DEEP_FILES = {
    "colour.png": (png(COLOUR), COLOUR),
    "alpha.png": (png(DEEP), DEEP),
    "grey-alpha.png": (png(DEEP[..., :2]), DEEP[..., :2]),
    "colour.tif": (tiff(COLOUR), COLOUR),
    "no-suffix": (tiff(COLOUR, bigtiff=True, byteorder=">"), COLOUR),
    "lzw.tif": (tiff(COLOUR, compression="lzw", predictor=True), COLOUR),
    "alpha.tif": (tiff(DEEP), DEEP),
    "spare-sample.tif": (tiff(DEEP, extrasamples=["unspecified"]), COLOUR),
    "premultiplied.tif": (
        tiff(np.dstack([COLOUR / 65535 * OPACITY, OPACITY]).round().astype("u2"), extrasamples=[1]),
        DEEP,
    ),
    "planar.tif": (tiff(PLANES, planarconfig="separate"), COLOUR),
    "planar-floats.tif": (tiff(PLANES / 65535, planarconfig="separate"), COLOUR),
    "planar-bytes.tif": (tiff(PLANES.astype("u1"), planarconfig="separate"), COLOUR.astype("u1")),
    "12-bit.tif": (tiff(COLOUR >> 4, bitspersample=12), (COLOUR >> 4) / 4095),
    "negative.tif": (tiff(~PLANES[0], "miniswhite"), PLANES[0]),
    "1-bit.tif": (tiff(PLANES[0] > 30_000, "miniswhite"), PLANES[0] <= 30_000),
    "inks.tif": (tiff(np.dstack([~COLOUR, 0 * OPACITY]), "separated"), COLOUR),
    "pages.tif": (tiff(np.stack([COLOUR, COLOUR // 2])), COLOUR),
    "three-grey-pages.tif": (tiff(PLANES / 65535, "minisblack"), PLANES[0]),
    "plain-pages.tif": (tiff(PLANES, "minisblack", metadata=None), PLANES[0]),
    "narrow-pages.tif": (tiff(COLOUR / 65535, "minisblack"), COLOUR),
    "bands.tif": (tiff(PLANES, "minisblack", planarconfig="separate"), COLOUR),
    "channels.ome.tif": (tiff(STACK, "minisblack", metadata={"axes": "CZYX"}), COLOUR),
    "two-channels.tif": (
        tiff(STACK[:2].swapaxes(0, 1), None, imagej=True, metadata={"axes": "TCYX"}),
        COLOUR * np.uint16([1, 1, 0]),
    ),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_a_file_keeps_its_depth_and_gives_its_first_frame(name, tmp_path):
    save, pixels = DEEP_FILES[name]
    save(tmp_path / name)
    read, expected = (as_picture(image).rgb(slice(None)) for image in (tmp_path / name, pixels))
    np.testing.assert_allclose(read, expected, atol=0.6 / 65535)


def test_more_channels_than_colours_are_refused(tmp_path):
    tiff(np.moveaxis(DEEP, -1, 0), "minisblack", metadata={"axes": "CYX"})(tmp_path / "x.ome.tif")
    with pytest.raises(ValueError, match="it has 4 channels"):
        ppmix.segment(tmp_path / "x.ome.tif")


def test_a_tiff_beyond_pillows_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    tiff(COLOUR)(tmp_path / "x.tif")
    with pytest.raises(ValueError, match="more than 200 pixels"):
        ppmix.segment(tmp_path / "x.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("x.tif", "RGBA"), ("x.tif", "P"), ("x.jpg", "RGB")])
def test_every_orientation_is_turned_as_pillow_turns_it(name, mode, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(COLOUR.astype(np.uint8)).convert(mode).save(tmp_path / name, exif=exif)
    with (tmp_path / name).open("rb") as file, Image.open(file) as image:
        expected = ImageOps.exif_transpose(image).convert("RGB")
    np.testing.assert_array_equal(as_picture(tmp_path / name).pixels[..., :3], expected)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(ppmix.segment(tmp_path / "turned.png"), HALVES)


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (RGB[:6], ValueError, "smaller than the 7 x 7 window"),
        (GREY[:, :1], ValueError, "smaller than the 7 x 7 window"),
        (np.zeros((0, 9)), ValueError, "has shape"),
        (GREY[0], ValueError, "has shape"),
        (RGB.transpose(2, 0, 1), ValueError, r"\(H, W, 3\)"),
        (RGB[None], ValueError, "Give one image"),
        (np.where(HALVES, np.nan, 0.5), ValueError, "NaN"),
        (np.full((9, 9), np.inf), ValueError, "infinite"),
        (None, TypeError, "array of numbers"),
    ],
)
def test_bad_images(image, error, message):
    with pytest.raises(error, match=message):
        ppmix.segment(image)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_damaged_tiff(tmp_path):
    (tmp_path / "damaged.tif").write_bytes(b"II*\0garbagegarbage")
    with pytest.raises(ValueError, match=r"damaged\.tif is not an image"):
        ppmix.segment(tmp_path / "damaged.tif")


@pytest.mark.parametrize("kept", [4, -20])
def test_a_cut_tiff_of_floats(kept, tmp_path):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, RGB / 255, photometric="rgb", compression="zlib")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.tif is not an image.*damaged"):
        ppmix.segment(path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("in.png")
    return tmp_path


@pytest.mark.parametrize("name", ["labels.npy", "labels.NPY", "labels.png", "labels.tif"])
def test_the_command_writes_boundaries_and_labels(name, folder, capsys):
    assert main(["segment", "in.png", "-o", "out.png", "--labels", name]) == 0
    assert capsys.readouterr().out.startswith("2 segments in 50 x 40 pixels")
    np.testing.assert_array_equal(io.imread("out.png"), draw_boundaries(RGB, HALVES))
    read = np.load if name.lower().endswith("npy") else io.imread
    np.testing.assert_array_equal(read(name), HALVES)


def test_the_command_passes_its_options_on(folder):
    options = "--protocol paper --model jeffreys --objective mml --max-components 3 --seed 2"
    assert main(["segment", "in.png", "--labels", "labels.npy", *options.split()]) == 0
    model = ppmix.models.jeffreys()
    expected = ppmix.segment(RGB, model, "mml", protocol="paper", max_components=3, seed=2)
    np.testing.assert_array_equal(np.load("labels.npy"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("text.png -o old.png", "text.png is not an image"),
        ("text.tif -o old.png", "text.tif is not an image"),
        ("cut.png -o old.png", "cut.png cannot be read as an image"),
        ("tiny.png -o old.png", "smaller than the 7 x 7 window"),
        ("absent.png -o old.png", "absent.png: No such file"),
        ("in.png -o ./in.png", "never overwritten"),
        ("in.png -o old.png --labels old.png", "two outputs"),
        ("in.png --labels labels.jpg", "--labels writes .npy"),
        ("in.png -o out", "--output writes .png"),
    ],
)
def test_the_command_fails_in_one_line_and_changes_nothing(arguments, message, folder, capsys):
    for name in ("text.png", "text.tif", "old.png"):
        (folder / name).write_text("a,b\n1,2\n")
    (folder / "cut.png").write_bytes((folder / "in.png").read_bytes()[:70])
    Image.fromarray(RGB[:5]).save("tiny.png")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["segment", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def run_command(*words):
    """In a process of its own, because libtiff writes past `sys.stderr`."""
    code = "import sys; from ppmix.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "segment", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("compression", ["tiff_lzw", "jpeg"])
def test_the_command_fails_in_one_line_on_a_damaged_tiff(compression, tmp_path):
    path = tmp_path / "cut.tif"
    Image.fromarray(RGB).save(path, compression=compression)
    path.write_bytes(path.read_bytes()[: -20 if compression == "jpeg" else 60])
    (line,) = run_command(path).stderr.splitlines()
    assert line.startswith("ppmix: error:") and "damaged" in line


def test_the_command_passes_on_warnings_about_an_image_that_it_can_read(tmp_path):
    path = tmp_path / "cut.tif"
    Image.fromarray(GREY).save(path, compression="tiff_lzw")
    path.write_bytes(path.read_bytes()[:-2])
    done = run_command(path)
    assert done.stdout.startswith("2 segments") and "ppmix: warning:" in done.stderr


def test_the_command_names_the_missing_extra():
    code = "import sys; sys.modules['skimage'] = None; from ppmix.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "segment", "in.png"], capture_output=True, text=True
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "ppmix[image]" in line
