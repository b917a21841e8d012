"""Finding copies of an image, also resized or re-encoded ones, without comparing all pairs.

A perceptual hash brings likely copies next to each other in a few sort orders. Thumbnails sift those pairs, and the
images themselves, at a common size, decide.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

_SIDE, _FREQUENCIES = 16, 8
_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
_ORDERS, _NEIGHBOURS = 12, 3
_COMPARED_SIDE = 64
_MOST_BITS_APART = 12  # of a hash's 64
_THUMBNAIL_GAP = 6.0  # in brightness, on average
_MOST_GAP = 24.0  # in brightness, at any pixel
_MOST_SHARE = 0.3  # in colour, which JPEG keeps less well, as a share of the image's own contrast


class Signature(NamedTuple):
    """`pixels` is a hash of the exact pixels."""

    pixels: int
    size: tuple[int, int]
    lossy: bool
    thumbnail: bytes


def thumbnail(image: Image.Image) -> bytes:
    return image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=8).convert("L").tobytes()


def groups_of_copies(signatures: Sequence[Signature], load: Callable[[int], Image.Image]) -> list[list[int]]:
    """The indices of each set of two or more images that show the same."""
    leader: dict[int, int] = {}
    parents = [leader.setdefault(signature.pixels, index) for index, signature in enumerate(signatures)]

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    distinct = list(leader.values())
    for left, right in _likely_pairs([signatures[index] for index in distinct]):
        first, second = distinct[left], distinct[right]
        one, other = signatures[first], signatures[second]
        # Without loss and at one size, a copy would have the very same pixels.
        possible = one.lossy or other.lossy or one.size != other.size
        if possible and root(first) != root(second) and _look_alike(load(first), load(second)):
            parents[root(second)] = root(first)
    groups: dict[int, list[int]] = {}
    for index in range(len(signatures)):
        groups.setdefault(root(index), []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def _likely_pairs(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    thumbnails = np.frombuffer(b"".join(each.thumbnail for each in signatures), np.uint8).reshape(-1, _SIDE, _SIDE)
    bits = np.concatenate([_hash_bits(part) for part in np.array_split(thumbnails, len(thumbnails) // 4096 + 1)])
    random = np.random.RandomState(0)
    seen: set[tuple[int, int]] = set()
    for _ in range(_ORDERS):
        # Copies differ in a few bits; in most orders of the bits, those come late enough to keep them together.
        keys = np.ascontiguousarray(np.packbits(bits[:, random.permutation(bits.shape[1])], axis=1)).view(">u8")[:, 0]
        order = np.argsort(keys)
        for distance in range(1, _NEIGHBOURS + 1):
            close = np.bitwise_count(keys[order[:-distance]] ^ keys[order[distance:]]) <= _MOST_BITS_APART
            for left, right in zip(order[:-distance][close].tolist(), order[distance:][close].tolist(), strict=True):
                pair = min(left, right), max(left, right)
                if pair in seen:
                    continue
                if np.abs(thumbnails[left].astype(np.int16) - thumbnails[right]).mean() < _THUMBNAIL_GAP:
                    seen.add(pair)
                    yield pair


def _hash_bits(thumbnails: npt.NDArray[np.uint8]) -> npt.NDArray[np.bool_]:
    """Whether each low frequency is positive. The margin keeps those of a plain or symmetric image from flickering."""
    frequencies = _COSINES @ thumbnails @ _COSINES.T
    flat = frequencies.reshape(len(thumbnails), _FREQUENCIES**2)
    bits: npt.NDArray[np.bool_] = flat > 0.01 * np.abs(flat[:, 1:]).max(axis=1, keepdims=True, initial=1)
    return bits


def _look_alike(first: Image.Image, second: Image.Image) -> bool:
    size = tuple(min(_COMPARED_SIDE, max(4, min(pair) // 2)) for pair in zip(first.size, second.size, strict=True))
    one, other = (
        np.asarray(each.resize((size[0], size[1]), Image.Resampling.BILINEAR), np.float32) for each in (first, second)
    )
    gap = one - other
    contrast = (one - one.mean(axis=(0, 1))).std()
    return bool(
        np.abs(gap @ (0.299, 0.587, 0.114)).max() <= _MOST_GAP and np.sqrt((gap**2).mean()) <= _MOST_SHARE * contrast
    )
