import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, features
from torchvision.transforms import v2

from datamodules import DataError
from datamodules.decode.images import decode, image_size, open_image
from datamodules.decode.jpeg import Jpeg
from datamodules.decode.png import GREY, RGB, RGBA, decode_png
from tests.data import PLAIN, encode, folder, gap, hwc, jpeg, noise, photo, rows, write

PHOTO = photo(0, (48, 32))
GREYS = np.asarray(PHOTO.convert("L"))
HALF_CLEAR = Image.merge("RGBA", (*PHOTO.split(), Image.new("L", PHOTO.size, 128)))
OVER_WHITE = np.asarray(PHOTO) * (128 / 255) + 127
PALETTE = PHOTO.quantize(16)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def as_pillow_shows(data):
    return ImageOps.exif_transpose(open_image(data)).convert("RGB")


FILES = {
    "progressive JPEG": (data := encode(PHOTO, "JPEG", progressive=True), as_pillow_shows(data)),
    "grey JPEG": (data := encode(PHOTO.convert("L"), "JPEG"), as_pillow_shows(data)),
    "CMYK JPEG": (data := encode(PHOTO.convert("CMYK"), "JPEG"), as_pillow_shows(data)),
    "multi-picture JPEG": (
        data := encode(PHOTO, "MPO", save_all=True, append_images=[noise(1)]),
        as_pillow_shows(data),
    ),
    "JPEG with a trailer": (data := encode(PHOTO, "JPEG") + b"a motion photo's video", as_pillow_shows(data)),
    "JPEG with stray bytes": (
        encode(PHOTO, "JPEG")[:-2] + bytes(9) + b"\xff\xd9",
        as_pillow_shows(encode(PHOTO, "JPEG")),
    ),
    "WebP": (encode(HALF_CLEAR, "WEBP", lossless=True), OVER_WHITE),
    "animated GIF": (encode(PALETTE, "GIF", save_all=True, append_images=[noise(1)]), PALETTE.convert("RGB")),
    "BMP": (encode(PHOTO, "BMP"), PHOTO),
    "TIFF": (encode(PHOTO, "TIFF"), PHOTO),
    "16-bit TIFF": (encode(Image.fromarray(GREYS.astype(np.uint16) * 257), "TIFF"), GREYS[..., None]),
    "float TIFF": (encode(Image.fromarray(GREYS.astype(np.float32) / 255), "TIFF"), GREYS[..., None]),
    "16-bit PNG": (encode(Image.fromarray(GREYS.astype(np.uint16) * 257)), GREYS[..., None]),
    "grey PNG": (encode(PHOTO.convert("L")), GREYS[..., None]),
    "PNG with alpha": (encode(HALF_CLEAR), OVER_WHITE),
    "PNG with a clear colour": (
        encode(Image.new("RGB", (4, 4), "red"), transparency=(255, 0, 0)),
        np.full((4, 4, 3), 255),
    ),
    "palette PNG": (encode(PALETTE), PALETTE.convert("RGB")),
}
AVIF = ["AVIF"] if features.check("avif") else []  # some builds of Pillow lack it
for kind in AVIF:
    FILES[kind] = (data := encode(PHOTO, kind), as_pillow_shows(data))
for kind in ("JPEG", "PNG", "WEBP", "TIFF", *AVIF):
    FILES[f"turned {kind}"] = (data := encode(PHOTO, kind, exif=turned(6)), as_pillow_shows(data))


@pytest.mark.parametrize("name", FILES)
def test_every_path_gives_what_a_viewer_shows(tmp_path, name):
    data, expected = FILES[name]
    write(tmp_path, {"a/misnamed.jpg": data})
    fused = folder(tmp_path, **PLAIN).train_dataloader()
    in_worker = folder(tmp_path, **{**PLAIN, "train_transform": [v2.Lambda(lambda image: image), v2.PILToTensor()]})
    first, cached, worked = (hwc(rows(each)[0]["image"]) for each in (fused, fused, in_worker.train_dataloader()))
    assert gap(first, expected).max() <= 1
    assert np.array_equal(first, cached)
    assert np.array_equal(first, worked)
    assert image_size(data) == first.shape[:2]
    assert first.shape[:2] == (48, 32) or "turned" not in name


@pytest.mark.parametrize("orientation", range(10))
def test_every_exif_orientation(orientation):
    data = encode(PHOTO, "JPEG", exif=turned(orientation))
    assert gap(decode(data).pixels, as_pillow_shows(data)).max() <= 1


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def png_of(width, height, kind, lines):
    header, packed = struct.pack(">IIBBBBB", width, height, 8, kind, 0, 0, 0), zlib.compress(lines)
    halves = chunk(b"IDAT", packed[:5]) + chunk(b"IDAT", packed[5:])
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + halves + chunk(b"IEND", b"")


@given(st.integers(1, 70), st.integers(1, 30), st.sampled_from([(GREY, 1), (RGB, 3), (RGBA, 4)]), st.integers(0, 999))
def test_generated_pngs_with_every_filter_match_pillow(width, height, layout, seed):
    random = np.random.default_rng(seed)
    lines = random.integers(0, 256, (height, 1 + width * layout[1]), dtype=np.uint8)
    lines[:, 0] = random.integers(0, 5, height)
    data = png_of(width, height, layout[0], lines.tobytes())
    assert np.array_equal(decode_png(data, (layout[0],)), np.atleast_3d(open_image(data)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
@pytest.mark.parametrize("share", [0.3, 0.97])
def test_a_cut_off_file_is_found_whatever_the_crop(tmp_path, kind, share):
    data = encode(noise(0, (200, 200)), kind)
    write(tmp_path, {"a/cut.jpg": data[: int(len(data) * share)]})
    top_corner = [v2.Pad([0, 0, 0, 0]), v2.CenterCrop(4), v2.PILToTensor()]
    with pytest.raises(DataError, match=r"cut\.jpg"):
        rows(folder(tmp_path, train_transform=top_corner, cache=False).train_dataloader())


def test_a_thumbnails_end_marker_does_not_hide_a_cut():
    data = encode(noise(0, (200, 200)), "JPEG", comment=jpeg(0))
    with pytest.raises(OSError, match="truncated"):
        decode(data[:-2000])


def test_huge_images_are_refused_from_their_header():
    small = jpeg(0)
    at = Jpeg.parse(small).height_at
    with pytest.raises(DataError, match="past the limit"):
        decode(small[:at] + struct.pack(">HH", 60000, 60000) + small[at + 4 :])
    with pytest.raises(Image.DecompressionBombError):
        decode(png_of(60000, 60000, RGB, b""))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("phone.HEIC", b"\0\0\0\x18ftypheic" + bytes(40), "pillow-heif"),
        ("empty.png", b"", "empty"),
        ("page.jpg", b"<html>404</html>", "not an image"),
        ("depth.tif", encode(Image.new("F", (4, 4), 812.0), "TIFF"), "loader="),
    ],
)
def test_what_cannot_be_shown_is_named_with_its_cause(tmp_path, name, data, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        rows(folder(write(tmp_path, {f"a/{name}": data})).train_dataloader())
