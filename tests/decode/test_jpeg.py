import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from datamodules.decode.images import decode
from datamodules.decode.jpeg import Jpeg
from tests.data import encode, noise, photo

SHARES = st.tuples(st.floats(0, 1), st.floats(0, 1)).map(sorted)


@pytest.fixture(autouse=True)
def _room_to_encode(monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 20)  # Pillow's guess is too small for noise


@st.composite
def jpegs(draw, **options):
    # Turned images are reduced only by what divides their sides.
    size = draw(st.tuples(*[st.integers(200, 330) | st.sampled_from([208, 264])] * 2))
    image = Image.blend(photo(0, size), noise(1, size), draw(st.sampled_from([0.2, 1])))
    exif = Image.Exif()
    exif[0x0112] = draw(st.sampled_from([1] * 4 + [*range(2, 9)]))
    return encode(
        image.convert(draw(st.sampled_from(["RGB", "RGB", "L"]))),
        "JPEG",
        **{
            "quality": draw(st.sampled_from([75, 95, 100])),
            "subsampling": draw(st.sampled_from([0, 1, 2])),
            "optimize": draw(st.booleans()),
            "progressive": draw(st.sampled_from([False] * 4 + [True])),
            "restart_marker_blocks": draw(st.sampled_from([0, 0, 1, 7, 100])),
            "exif": exif,
            **options,
        },
    )


def box_of(shape, rows, columns):
    (top, bottom), (left, right) = (
        [int(share * (side - 1)) for share in shares] for side, shares in zip(shape, (rows, columns), strict=False)
    )
    return top, left, bottom + 1, right + 1


def within(picture, box):
    top, left, bottom, right = np.subtract(box, picture.corner * 2)
    assert min(top, left) >= 0
    return picture.pixels[top:bottom, left:right]


@settings(max_examples=300)
@given(jpegs(), st.sampled_from([1, 2, 4, 8]), SHARES, SHARES)
def test_parts_of_generated_jpegs_have_the_pixels_of_the_whole(data, reduction, rows, columns):
    whole = decode(data, lambda size: reduction)
    assert whole.pixels.shape[:2] == tuple(-(-side // whole.reduction) for side in whole.size)
    box = box_of(whole.pixels.shape, rows, columns)
    part = decode(data, lambda size: reduction, lambda size, reduction: box)
    assert np.array_equal(within(part, box), within(whole, box))


def by_libjpeg(data, reduction=1):
    height, width = (-(-side // reduction) for side in simplejpeg.decode_jpeg_header(data, strict=False)[:2])
    return simplejpeg.decode_jpeg(data, min_height=height, min_width=width, strict=False)


@settings(max_examples=300)
@given(jpegs(progressive=False), st.sampled_from([1, 1, 2, 4, 8]), SHARES, SHARES)
def test_our_decoder_gives_libjpegs_very_pixels_for_generated_jpegs(data, reduction, rows, columns):
    assume(len(data) > 8 << 10)
    expected = by_libjpeg(data, reduction)
    for top, left, bottom, right in ((0, 0, *expected.shape[:2]), box_of(expected.shape, rows, columns)):
        left -= left % 2
        actual = Jpeg.parse(data)._box((top, left, bottom, right), reduction)
        assert np.array_equal(actual, expected[top:bottom, left:right])


@settings(max_examples=500)
@given(jpegs(progressive=False, exif=b""), st.sampled_from([1, 1, 2, 4, 8]), st.integers(0, 1 << 32))
def test_damage_in_generated_jpegs_gives_libjpegs_pixels_or_its_refusal(data, reduction, seed):
    random, damaged = np.random.default_rng(seed), np.frombuffer(data, np.uint8).copy()
    at = random.integers(2, Jpeg.parse(data).scan_at + 14 if seed % 2 else len(data) - 2, random.integers(1, 4))
    damaged[at] = random.choice([0, 255, *random.integers(0, 256, 4)], len(at))
    jpeg = Jpeg.parse(damaged.tobytes())
    assume(jpeg and jpeg.whole and jpeg.height * jpeg.width < 1 << 22)
    results = []
    for read in (lambda: jpeg.decode(reduction)[0], lambda: jpeg._down_to(jpeg.height, reduction)):
        try:
            results.append(read().tobytes())
        except ValueError:
            results.append(None)
    assert results[0] == results[1]


@pytest.mark.parametrize("subsampling", ["440", "411"])
def test_rarer_kinds_of_jpeg_have_pillows_pixels(subsampling):
    image = noise(0, (150, 120))
    for data in (
        simplejpeg.encode_jpeg(np.asarray(image), colorsubsampling=subsampling),
        encode(image, "JPEG", keep_rgb=True),
    ):
        assert np.array_equal(decode(data).pixels, Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("options", [{}, {"subsampling": 0, "optimize": True}, {"restart_marker_rows": 1}])
def test_little_more_than_the_crop_is_decoded(options):
    part = decode(encode(noise(0, (400, 400)), "JPEG", **options), needed=lambda *_: (200, 200, 264, 264))
    assert max(part.pixels.shape) == 64


@pytest.mark.parametrize("needed", [None, lambda *_: (0, 0, 8, 8)])
def test_an_error_after_a_warning_is_an_error(needed):
    data = encode(noise(0), "JPEG")
    tables, scan = data.index(b"\xff\xc4"), data.index(b"\xff\xda")
    damaged = bytearray(data)
    damaged[tables + 21] = 200  # no DC code has such a symbol
    damaged[scan + 11] = 1  # a sequential scan starts at 0, which libjpeg only warns of
    with pytest.raises(OSError, match="broken data"):
        decode(bytes(damaged), needed=needed)


@settings(max_examples=300)
@given(jpegs(progressive=False), SHARES, SHARES, st.integers(0, 1 << 32))
def test_damage_in_generated_jpegs_gives_the_same_pixels_in_a_part(data, rows, columns, seed):
    random, damaged = np.random.default_rng(seed), np.frombuffer(data, np.uint8).copy()
    start = data.index(b"\xff\xc4") if seed % 4 == 0 else Jpeg.parse(data).scan_at
    at = random.integers(start, start + 400 if seed % 2 == 0 else len(data) - 2, random.integers(1, 4))
    damaged[at] = random.choice([0, 255, *random.integers(0, 256, 4)], len(at))
    try:
        whole = decode(damaged.tobytes())
    except (OSError, ValueError):
        whole = None
    box = box_of(decode(data).pixels.shape, rows, columns)
    try:
        part = decode(damaged.tobytes(), needed=lambda size, reduction: box)
    except (OSError, ValueError):
        assert whole is None
    else:
        assert whole is None or np.array_equal(within(part, box), within(whole, box))
