"""What Pillow refuses as damaged we refuse, wherever the crop lies; and what it reads, we read."""

import io
import random

import numpy as np
import pytest
from PIL import Image

from datamodules.decode.images import decode
from datamodules.tools import check
from tests.data import encode, folder, jpeg, photo, write

KINDS = {
    "baseline": ("JPEG", {}),
    "progressive": ("JPEG", {"progressive": True}),
    "restarts": ("JPEG", {"restart_marker_rows": 1}),
    "png": ("PNG", {"dpi": (72, 72)}),
}


def outcome(read):
    try:
        return read()
    except (OSError, ValueError, SyntaxError):
        return None


@pytest.mark.parametrize("kind", KINDS)
def test_generated_foreign_sectors(kind):
    chance, refused = random.Random(kind), 0
    whole = encode(photo(1, (320, 240)), KINDS[kind][0], **KINDS[kind][1])
    for _ in range(150):
        at, size = chance.randrange(700, len(whole) - 600), chance.choice([4, 512, 4096])
        sector = chance.choice([chance.randbytes(size), bytes(size), jpeg(2, (200, 200))[:size]])
        data = (whole[:at] + sector + whole[at + size :])[: len(whole)]
        theirs = outcome(lambda data=data: np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))
        ours = outcome(lambda data=data: decode(data).pixels)
        corner = outcome(lambda data=data: decode(data, needed=lambda *_: (0, 0, 30, 60)))
        assert (ours is None, corner is None) == (theirs is None,) * 2, (at, size)
        assert theirs is None or np.array_equal(corner.pixels[:30, :60], ours[:30, :60]), (at, size)
        refused += theirs is None
    assert refused > 20


def test_what_follows_the_end_or_pads_it_is_no_damage():
    whole = jpeg(0, (200, 150))
    for data in (whole + b"\xff\xd8\xff\xe1 a second picture", whole[:-2] + b"\xff\xff\xff\xd9", whole + bytes(99)):
        assert np.array_equal(decode(data).pixels, decode(whole).pixels)


def test_check_finds_a_foreign_sector(tmp_path):
    whole = jpeg(3, (400, 300))
    write(tmp_path, {"a/good.jpg": whole, "a/bad.jpg": whole[:9000] + jpeg(4)[:512] + whole[9512:]})
    assert [each.id for each in check(folder(tmp_path)).unreadable] == ["a/bad.jpg"]
