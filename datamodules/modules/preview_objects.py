"""Boxes, masks and keypoints drawn over an image."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_MASK_OPACITY, _POINT_RADIUS = 110, 2


def colour_of(label: int) -> tuple[int, ...]:
    """Neighbouring labels get hues far apart."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.8, 1))


def with_objects(
    picture: Image.Image, size: tuple[int, int], sample: Mapping[str, Any], classes: Sequence[str], font: Any
) -> Image.Image:
    """The sample's coordinates are those of an image of this width and height."""
    picture, scale, labels = picture.copy(), np.divide(picture.size, size), sample["labels"].tolist()
    for label, mask in zip(labels, sample.get("masks", ()), strict=False):
        opacity = Image.fromarray(mask.numpy() * np.uint8(_MASK_OPACITY)).resize(picture.size)
        picture.paste(colour_of(label), mask=opacity)
    draw, named = ImageDraw.Draw(picture), set()
    for label, box in zip(labels, (sample["boxes"].numpy() * np.tile(scale, 2)).tolist(), strict=True):
        draw.rectangle(box, outline=colour_of(label))
        if label not in named:  # once is enough, as the colour tells the others
            named.add(label)
            draw.rectangle(draw.textbbox(box[:2], classes[label], font), colour_of(label))
            draw.text(box[:2], classes[label], "black", font)
    for points in sample.get("keypoints", ()):
        for number, (x, y, visibility) in enumerate((points.numpy() * (*scale, 1)).tolist()):
            if visibility:
                draw.circle((x, y), _POINT_RADIUS, colour_of(number), "black")
    return picture
