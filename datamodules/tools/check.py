"""Reading all of a module's data to find what is wrong with it."""

import io
import logging
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash
from PIL import Image

from datamodules.decode.arrays import decode_array
from datamodules.decode.images import ImageFormat, decode
from datamodules.decode.masks import MaskFormat
from datamodules.errors import DataError, OptionError
from datamodules.kernel.picture import check_alignable
from datamodules.language.conversations import as_messages
from datamodules.modules.base import DataModule
from datamodules.modules.preview import as_pil
from datamodules.table.columns import Conversations
from datamodules.table.fields import IMAGE, LABEL, MASK, MESSAGES, OBJECTS, Kind
from datamodules.table.objects import BACKGROUND
from datamodules.table.skipped import Failure
from datamodules.tools.records import Record, each_record, splits_of, suffix_of
from datamodules.tools.report import Copy, Problem, Report
from datamodules.tools.similar import Signature, groups_of_copies, thumbnail

log = logging.getLogger(__name__)

_LEVELS = np.arange(256) / 255


class _Seen(NamedTuple):
    signature: Signature
    classes: list[str]
    histogram: npt.NDArray[np.int64]


def check(module: DataModule) -> Report:
    """Unreadable files, missing partners, duplicates, leaks between splits, conflicting labels, and statistics.

    Args:
        module: Any of this package's DataModules.

    Examples:
        >>> report = check(data)
        >>> report.ok, report.leaks
    """
    module = module.with_options(on_error="skip")
    module.skipped.quiet = True
    splits = splits_of(module)
    if any(leaf.items is not None for table in module.tables.values() for leaf in table.leaves.values()):
        log.info("Your code makes these images. Copies that it crops or flips at random are not found.")
    report = Report(incomplete=[Problem(id, message) for id, message in module.skipped.items()])
    format = ImageFormat.of(module)
    look = partial(_look, format, MaskFormat.of(module))
    good: list[tuple[Record, Signature, list[str]]] = []
    histogram = np.zeros((3, 256), np.int64)
    for split in splits:
        report.samples[split] = 0
        try:
            module.dataset(split)
        except OptionError:
            pass  # about the transforms, which are not what is checked
        except DataError as error:  # masks that training would refuse
            report.unreadable.append(Problem(split, str(error)))
        balance = Counter({name: 0 for name in module.classes or () if name != BACKGROUND})
        for record, seen in each_record(module, split, look, "Checking"):
            report.samples[split] += 1
            if isinstance(seen, Failure):
                report.unreadable.append(Problem(seen.id, seen.message))
                continue
            if seen is None:
                continue
            report.mended += _mended(record)
            good.append((record, seen.signature, seen.classes))
            balance.update(seen.classes)
            if split == splits[0]:
                histogram += seen.histogram
        if balance.total():
            report.class_counts[split] = dict(balance)

    if histogram.any():
        mean = histogram @ _LEVELS / histogram.sum(axis=1)
        variance = (histogram @ _LEVELS**2 / histogram.sum(axis=1) - mean**2).clip(min=0)
        report.mean, report.std = mean.round(4).tolist(), np.sqrt(variance).round(4).tolist()
    report.sizes = Counter(signature.size for _, signature, _ in good)
    if good:
        _add_copies(report, good, format)
    return report


def _add_copies(report: Report, good: list[tuple[Record, Signature, list[str]]], format: ImageFormat) -> None:
    signatures = [signature for _, signature, _ in good]
    for group in groups_of_copies(signatures, lambda index: _picture(format, good[index][0])):
        # Rows that name one file, as an image's captions do, are one copy.
        copies = {(each.split, each.file_key, *names): (each, names) for each, _, names in map(good.__getitem__, group)}
        if len(copies) > 1:
            report.add_copies(
                [Copy(each.id, each.split, names, partial(_picture, format, each)) for each, names in copies.values()]
            )


def _look(format: ImageFormat, mask_format: MaskFormat, record: Record) -> _Seen | Failure | None:
    """None for a good sample that has not just one image."""
    field = IMAGE  # the one that is being read, for the message
    try:
        images, values = record.read()
        if isinstance(record.table.columns.get(MESSAGES), Conversations):
            as_messages(values[MESSAGES], len(record.listed) + (IMAGE in images))
        for field in record.table.arrays:
            decode_array(images[field], field)
        for field in record.listed:
            decode(images[field], format=format)
        if IMAGE not in images:
            return None
        field = IMAGE
        image = _decoded(images[IMAGE], format)
        record.check_followers(image.size[::-1])
        for field in images.keys() - {IMAGE} - (record.table.stored.keys() - record.table.images.keys()):
            is_mask = field == MASK or record.table.kinds.get(field) is Kind.MASK
            partner = mask_format.decode(images[field]) if is_mask else decode(images[field], format=format)
            check_alignable(partner.size, image.size[::-1], record.where())
    except Exception as error:
        return Failure.of(record.id, getattr(error, "filename", None) or record.where(field), error)
    lossy = suffix_of(images[IMAGE]) not in ("png", "bmp", "ppm", "npy")
    signature = Signature(xxhash.xxh3_128_intdigest(image.tobytes(), image.width), image.size, lossy, thumbnail(image))
    objects = values.get(OBJECTS, ()) if record.table.objects is not None else ()
    classes = record.class_names(values.get(LABEL)) + sorted(each["category"] for each in objects)
    return _Seen(signature, classes, np.reshape(image.histogram(), (3, 256)))


def _mended(record: Record) -> list[Problem]:
    if record.table.objects is None:
        return []
    ((clipped, dropped),) = record.table.objects.mended[record.table.rows_at(np.array([record.index]))].tolist()
    counts = [f"{count} {fault}" for count, fault in ((clipped, "overhanging"), (dropped, "empty")) if count]
    return [Problem(record.id, f"{record.where()}: {' and '.join(counts)}")] if counts else []


def _picture(format: ImageFormat, record: Record) -> Image.Image:
    return _decoded(record.read()[0][IMAGE], format)


def _decoded(data: bytes, format: ImageFormat) -> Image.Image:
    if data.startswith(b"\x93NUMPY"):
        return as_pil(np.load(io.BytesIO(data)))
    return Image.fromarray(decode(data, format=format).pixels)
