"""A batch drawn as a grid: un-normalised, pairs side by side, masks laid over their images, and captions below."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from datamodules.errors import OptionError
from datamodules.language.conversations import text_of
from datamodules.loading.samples import Samples
from datamodules.modules.preview_objects import colour_of, with_objects
from datamodules.sources.arrow import is_conversation
from datamodules.sources.naming import conventional
from datamodules.table.fields import (
    ANSWER,
    CONDITIONING,
    ID,
    IMAGE,
    IMAGES,
    LABEL,
    MASK,
    MESSAGES,
    QUESTION,
    TEXT,
    Kind,
)
from datamodules.table.samples import as_fields

_SIDE, _GAP, _LINE, _MOST_LINES = 208, 10, 18, 3
_ROW_WIDTH = 4 * (_SIDE + _GAP)
_BESIDE = (Kind.IMAGE, Kind.GUIDE, Kind.MAP, Kind.SCALED)
_INK, _PAPER = "#1b1f24", "white"


def draw_batch(batch: Any, dataset: Samples) -> Image.Image:
    fields = {conventional(str(key)) or key: values for key, values in reversed(list(as_fields(batch).items()))}
    if dataset.table.has_objects:
        fields = dict(batch)  # whose "labels" are the objects'
    if IMAGES in fields and IMAGE not in fields:
        normalize = next(iter(dataset.parts.values())).programs[0].pipelines[0].normalize
        notes = map(_conversation, fields[MESSAGES]) if MESSAGES in fields else fields.get(TEXT, fields[ID])
        return _grid(
            [(_side_by_side(own, normalize), str(note)) for own, note in zip(fields[IMAGES], notes, strict=True)]
        )
    if IMAGE not in fields:
        raise OptionError(f"There is no image to show among the batch's fields: {list(fields)}.")
    if next(iter(dataset.parts.values())).programs[0].has_views:
        for name in fields.keys() & {IMAGE, CONDITIONING, MASK}:
            fields[name] = [list(views) for views in zip(*fields[name], strict=True)]
    count = len(fields[IMAGE])
    samples = [{name: values[at] for name, values in fields.items() if _has(values, count)} for at in range(count)]
    return _grid([_tile(sample, dataset) for sample in samples])


def _side_by_side(images: Sequence[Any], normalize: Any) -> list[Image.Image]:
    pictures = [as_pil(each, normalize) for each in images] or [Image.new("RGB", (_SIDE, 1), _PAPER)]
    return [_scaled(each, _SIDE / max(each.size) / min(2, len(pictures))) for each in pictures[:4]]


def _conversation(turns: Any) -> str | None:
    return "  ".join(f"{turn['role']}: {text_of(turn)}" for turn in turns) if is_conversation(turns) else None


def _has(values: Any, count: int) -> bool:
    return isinstance(values, list | torch.Tensor) and len(values) == count


def _tile(sample: Mapping[str, Any], dataset: Samples) -> tuple[list[Image.Image], str]:
    part = next(each for prefix, each in dataset.parts.items() if str(sample.get(ID, "")).startswith(prefix))
    program, ignored = part.programs[0], part.mask_format.ignore_index
    present = [name for name in (IMAGE, CONDITIONING, MASK) if sample.get(name) is not None]
    views = {name: sample[name] if program.has_views else [sample[name]] for name in present}
    images = [as_pil(image, each.normalize) for image, each in zip(views[IMAGE], program.pipelines, strict=True)]
    side = _SIDE * 3 // 2 if dataset.table.has_objects else _SIDE
    scale = side / max(max(image.size) for image in images)  # one for all, so that small views look small
    pictures, notes = [], [_label(sample.get(LABEL), dataset.classes), sample.get(TEXT)]
    notes += [sample.get(QUESTION), sample.get(ANSWER), _conversation(sample.get(MESSAGES))]
    for view, image in enumerate(images):
        if CONDITIONING in views:
            pictures.append(_scaled(as_pil(views[CONDITIONING][view]), scale))
        pictures.append(_scaled(image, scale))
        if "boxes" in sample and dataset.table.has_objects:
            pictures[-1] = with_objects(pictures[-1], image.size, sample, dataset.classes or (), _font())
        for name in (name for name, kind in program.kinds.items() if kind in _BESIDE and name not in views):
            beside = sample[name][view] if program.has_views else sample[name]
            own = as_pil(
                beside.nan_to_num(), program.pipelines[view].normalize if program.kinds[name] is Kind.IMAGE else None
            )
            pictures.append(own.resize(pictures[-1].size, Image.Resampling.NEAREST))
        if MASK in views:
            pictures.append(_overlay(_scaled(image, scale), np.asarray(views[MASK][view]).squeeze(), ignored))
    if MASK in views:
        ids = np.unique(np.concatenate([np.asarray(mask).ravel() for mask in views[MASK]])).tolist()
        notes.append(f"mask: {', '.join('ignored' if id == ignored else _name(id, dataset.classes) for id in ids)}")
    return pictures, "  |  ".join(str(note) for note in notes if note) or str(sample.get(ID, ""))


def as_pil(image: Any, normalize: Any = None) -> Image.Image:
    """An image from a C×H×W or H×W tensor, with a Normalize step undone."""
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    tensor = torch.as_tensor(image).cpu()
    tensor = tensor[None] if tensor.ndim == 2 else tensor
    if tensor.ndim == 3 and len(tensor) not in (1, 3) and tensor.shape[2] in (1, 3):
        tensor = tensor.permute(2, 0, 1)
    if tensor.ndim != 3 or len(tensor) not in (1, 3):
        raise OptionError(f"A tensor of shape {tuple(tensor.shape)} cannot be shown as an image.")
    if tensor.dtype != torch.uint8:
        tensor = tensor.float()
        if normalize is not None:
            tensor = tensor * torch.as_tensor(normalize.std).view(-1, 1, 1) + torch.as_tensor(normalize.mean).view(
                -1, 1, 1
            )
        elif tensor.min() < 0 or tensor.max() > 1:  # scaled in some way that we do not know
            tensor = (tensor - tensor.min()) / (tensor.max() - tensor.min()).clamp(min=1e-9)
        tensor = (tensor.clamp(0, 1) * 255).round().byte()
    return Image.fromarray(tensor.expand(3, -1, -1).permute(1, 2, 0).numpy())


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS)


def _overlay(image: Image.Image, mask: np.ndarray[Any, Any], ignored: int) -> Image.Image:
    ids = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST))
    pixels = np.asarray(image.convert("L").convert("RGB")) * 0.45
    for id in np.unique(ids).tolist():
        colour = (1, 1, 1) if id == ignored else np.array(colour_of(id)) / 255 * (id > 0)
        pixels[ids == id] += np.array(colour) * 140
    return Image.fromarray(pixels.astype(np.uint8))


def _name(index: int, classes: Sequence[str] | None) -> str:
    return classes[index] if classes and 0 <= index < len(classes) else str(index)


def _label(label: Any, classes: Sequence[str] | None) -> str | None:
    if not isinstance(label, torch.Tensor):
        return None if label is None else str(label)
    if not label.ndim and not label.is_floating_point():
        return _name(int(label), classes)
    if classes and label.shape == (len(classes),):
        shares = sorted(
            ((share, name) for share, name in zip(label.tolist(), classes, strict=True) if share), reverse=True
        )
        return ", ".join(name if share == 1 else f"{name} {share:.0%}" for share, name in shares)
    return ", ".join(f"{value:.4g}" for value in label.flatten()[:8].tolist())


def _grid(tiles: list[tuple[list[Image.Image], str]]) -> Image.Image:
    width = max(sum(picture.width + 2 for picture in pictures) - 2 for pictures, _ in tiles)
    height = max(picture.height for pictures, _ in tiles for picture in pictures)
    captions = [_wrapped(caption, width) for _, caption in tiles]
    cell = width + _GAP, height + _LINE * max(map(len, captions)) + 4 + _GAP
    across = min(len(tiles), max(1, round(_ROW_WIDTH / cell[0])))
    sheet = Image.new("RGB", (across * cell[0] + _GAP, math.ceil(len(tiles) / across) * cell[1] + _GAP), _PAPER)
    draw = ImageDraw.Draw(sheet)
    for at, ((pictures, _), lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = _GAP + at % across * cell[0], _GAP + at // across * cell[1]
        for number, line in enumerate(lines):
            draw.text((left, top + pictures[0].height + 3 + number * _LINE), line, _INK, _font())
        for picture in pictures:
            sheet.paste(picture, (left, top))
            left += picture.width + 2
    return sheet


def _wrapped(text: str, width: int) -> list[str]:
    lines: list[str] = []
    rest = " ".join(text.split())[:400]
    while rest and len(lines) < _MOST_LINES:
        end = next((end for end in range(len(rest), 1, -1) if _font().getlength(rest[:end] + "…") <= width), 1)
        if end < len(rest) and " " in rest[: end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1] + "…"] if rest else lines


@cache
def _font() -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 13)  # has many more letters than Pillow's own
    except OSError:
        return ImageFont.load_default(14)
