"""Signs that a manifest's columns are not what they would be taken for."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from datamodules.errors import DataError, OptionError, summarize
from datamodules.labels.raw_labels import NUMBER
from datamodules.options import LabelType
from datamodules.sources import archives, arrow
from datamodules.sources.manifest.dialect import is_wordy
from datamodules.sources.manifest.paths import are_numbered
from datamodules.sources.naming import is_image_name, look_like_splits
from datamodules.table import Files, Table, Values
from datamodules.table.columns import Arrow
from datamodules.table.fields import ID, IMAGE, KIND_BY_NAME, LABEL, MESSAGES, TEXT

_FEW_ROWS = 3  # may well be of so many classes
_ROWS_TO_LOOK_AT = 100


def unnamed_field(paths: Arrow, cells: Arrow, position: str, where: str) -> str:
    """What the one column beside the paths is, without a header. Classes are numbers, or else images share them."""
    if are_numbered(paths):
        return TEXT
    values = (each for value in arrow.to_values(cells) for each in (value if isinstance(value, list) else [value]))
    texts = [each.strip() for each in values if isinstance(each, str)]
    names = {text for text in set(texts) if not all(map(NUMBER.fullmatch, text.split()))}
    if look_like_splits(names):
        raise DataError(
            f"{where} has no header, and {summarize(sorted(names))} could be splits or classes. "
            f'Say which: columns={{"split": {position}}}, or columns={{"label": {position}}}.'
        )
    if any(map(_has_several_words, names)):
        is_label = 1 < len(names) <= len(texts) / 2
    else:
        is_label = len(names) < len(texts) or len(texts) <= _FEW_ROWS
    if not is_label:
        raise DataError(
            f"{where} has no header, and {max(sorted(names), key=len)!r:.80} could be a class or a caption. "
            f'Say which: columns={{"text": {position}}}, or columns={{"label": {position}}}, '
            'with label_type="multilabel" for tags.'
        )
    return LABEL


def _has_several_words(text: str) -> bool:
    return " " in text or is_wordy(text)


def check_targets(
    table: Table, where: str, label_type: LabelType | None, columns: Mapping[str, Any], settled: Collection[str]
) -> None:
    """A label, a caption or a mask under an unknown name would only pass through. The user has `settled` some."""
    others = [name for name in table.columns if name not in (ID, IMAGE)]
    if label_type and LABEL not in table.columns:
        raise OptionError(
            f"label_type is set, but no column among {summarize(others, 20)} is the label. Name it, as in "
            f'columns={{"label": "species"}}, or several as one: columns={{"label": {others[:3]}}}.'
        )
    has_target = TEXT in columns or TEXT in settled or any(name in (*KIND_BY_NAME, MESSAGES) for name in others)
    first_rows = np.arange(min(len(table), _ROWS_TO_LOOK_AT))
    for name in others:
        if name in (*settled, *columns, *KIND_BY_NAME) or not isinstance(table.columns[name], Values):
            continue
        texts = [each for each in table.take(name, first_rows) if isinstance(each, str)]
        if len(texts) == len(first_rows) and all(map(is_image_name, texts)) and _is_a_partner(table, texts[0]):
            raise DataError(
                f"{where}: the column {name!r} names other images, which would not be loaded. Use them with "
                f'columns={{"mask": "{name}"}} or kinds={{"{name}": "guide"}}, or keep their names with '
                f'kinds={{"{name}": "value"}}.'
            )
        if not has_target and 2 * sum(map(_is_sentence, texts)) > len(first_rows):
            raise DataError(
                f"{where} has no label or text, but its column {name!r} reads like captions. "
                f'Use it with columns={{"text": "{name}"}}, or do without: columns={{"text": None}}.'
            )


def _is_a_partner(table: Table, path: str) -> bool:
    """Of the first sample: a file that is there, and is not the image itself."""
    if not isinstance(images := table.columns.get(IMAGE), Files):
        return False
    partner = os.path.normpath(os.path.join(images.root, path))
    return archives.is_file(partner) and partner != os.path.normpath(images.path(int(table.rows_at(np.arange(1))[0])))


def _is_sentence(text: str) -> bool:
    return is_wordy(" ".join(word for word in text.split() if word[0].isalpha()))
