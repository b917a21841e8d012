"""What the cells of a label column say."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.options import LabelType
from datamodules.system.files import nfc
from datamodules.table import JsonValues, Values
from datamodules.table.columns import Rows, in_parts, without_dictionary

WHOLE = re.compile(r"[+-]?[0-9]+(\.0*)?")
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")

_WITH_COMMA = re.compile(r"[+-]?[0-9.]+,[0-9.,]+")
_SAVED_BY_NUMPY = re.compile(r"-?[0-9]\.[0-9]+e\+0[0-9]")
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?")
# A list, tuple or array as pandas prints it into a cell.
_PRINTED_LIST = re.compile(r"\[(.*)\]|\((['\"\d].*,.*)\)", re.DOTALL)
_SEVERAL = re.compile("[,;|{ ]")
_RANGE = re.compile(r"\(\d+, ?([2-9]|\d\d+)\)")
_MEMBER = re.compile(r"""'([^']*)'|"([^"]*)"|([-+.\de]+)(?=[\s,]|$)|([^\s,][^,]*)""")
_NAMES_TO_COMPARE = 500
_FLAGS = {"0": "0", "0.": "0", "0.0": "0", "False": "0", "1": "1", "1.": "1", "1.0": "1", "True": "1"}

Label = str | tuple[str, ...] | None


class RawLabels(NamedTuple):
    """A column as its distinct labels, and which of them each row has."""

    labels: list[Label]
    codes: Rows

    @classmethod
    def of(cls, column: Values, label_type: LabelType | None, classes: Collection[str]) -> "RawLabels":
        array = column.array
        if isinstance(column, JsonValues) or pa.types.is_nested(array.type):
            values, codes = column.take(np.arange(len(column))), np.arange(len(column))
        else:
            parts = list(in_parts(len(array))) or [slice(0, 0)]
            distinct = pc.unique(pa.chunked_array([pc.unique(without_dictionary(array[part])) for part in parts]))
            values, codes = distinct.to_pylist(), np.empty(len(array), np.int32)
            for part in parts:
                codes[part] = pc.index_in(without_dictionary(array[part]), distinct)
        cells = {value.strip() for value in values if isinstance(value, str)} - {""}
        in_lists = label_type != "class" and not cells <= set(classes) and (label_type or _are_lists(cells))
        labels = [_label(_unprinted(value) if in_lists else value) for value in values]
        if label_type == "multilabel":
            marked = any(re.search(r"[,;|]", each) for each in labels if isinstance(each, str))
            separator = r"[,;|]" if marked else r"\s"
            known = set(classes)
            labels = [
                each
                if isinstance(each, tuple)
                else _label([each] if each in known else re.split(separator, each or ""))
                for each in labels
            ]
        return cls(labels, codes)

    @property
    def names(self) -> set[str]:
        return {name for label in self.labels for name in names_in(label)}

    def without(self, blanks: set[str]) -> "RawLabels":
        return RawLabels([None if label in blanks else label for label in self.labels], self.codes)


def names_in(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label or ()


def blanks_among(names: set[str]) -> set[str]:
    """Among numbers, "NA" and its like mean that the label is missing; among names they are names."""
    blanks = {name for name in names if name.lower() in _NO_NUMBER}
    return blanks if blanks != names and all(map(NUMBER.fullmatch, names - blanks)) else set()


def are_measurements(names: set[str], listed: bool) -> bool:
    """A lone "3.0" is how pandas writes a class index, but a list of such is a vector."""
    words = sorted(name for name in names if not NUMBER.fullmatch(name))
    fractions = sorted(name for name in names - set(words) if not WHOLE.fullmatch(name) or (listed and "." in name))
    if words and all(map(_WITH_COMMA.fullmatch, words)):
        raise DataError(
            f"The label {words[0]!r} could be a decimal number or a list. "
            'Set label_type="regression" or "multilabel", or write it with a point.'
        )
    if fractions and words:
        raise DataError(
            f"The labels mix numbers, such as {fractions[0]}, with text, such as {words[0]!r}. "
            'Correct them, or set label_type="class" if all are names.'
        )
    return bool(fractions)


def check_single_names(names: set[str]) -> None:
    """A cell with several labels would become a class of its own."""
    for name in sorted(name for name in names if _SEVERAL.search(name)):
        if name.startswith("{") and name.endswith("}"):
            raise DataError(
                f"The label {name:.80} is a record, as labelling tools write for several choices. Write those as "
                '"Cat;Dog" and set label_type="multilabel", or set label_type="class" if it is a name.'
            )
        # Names have commas and spaces in them too, so those need more of a sign.
        is_marked = re.search("[;|]", name)
        parts = [part.strip() for part in re.split("[;|]" if is_marked else ", ?| ", name)]
        known = [part in names for part in parts]
        if len(parts) > 1 and (any(known) if is_marked else all(known) or all(map(str.isdigit, parts))):
            raise DataError(
                f'The label {name!r} could be one class or several. Set label_type="multilabel" or "class".'
            )
    _check_no_tags(sorted(name for name in names if " " in name)[:_NAMES_TO_COMPARE])


def _check_no_tags(names: list[str]) -> None:
    """Among tags that are parted by spaces, most cells are another cell and a word more."""
    words = [set(name.split()) for name in names]
    longer = [name for name, own in zip(names, words, strict=True) if any(other < own for other in words)]
    if len(longer) > max(2, len(names) / 2):
        raise DataError(
            f'The label {longer[0]!r} could be one class or several. Set label_type="multilabel" or "class".'
        )


def check_not_coordinates(labels: Sequence[Label]) -> None:
    """Lists of class indices vary in length, name no class twice, and use most of the numbers up to their greatest."""
    lists = [names_in(label) for label in labels]
    names = {name for each in lists for name in each}
    if len(set(map(len, lists))) > 1 or len(lists[0]) < 2 or not all(map(WHOLE.fullmatch, names)):
        return
    if any(len(set(each)) < len(each) for each in lists) or 4 * len(names) < max(map(float, names)):
        raise DataError(
            f"The label [{', '.join(lists[0])}] could be several classes, or numbers such as a point or a box. "
            'Set label_type="multilabel" or "regression".'
        )


def flag_count(labels: Sequence[Label]) -> int:
    """The number of classes if the lists are multi-hot already, else 0. Lists of indices would ascend."""
    lists = [[_FLAGS.get(name, "") for name in names_in(label)] for label in labels]
    if len(set(map(len, lists))) > 1 or not all(map(all, lists)):
        return 0
    return len(lists[0]) if any(each != sorted(set(each)) for each in lists) else 0


def number(name: str) -> float:
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", name):
        raise DataError(
            f"The comma in the label {name} could mark decimals or thousands. Write it with a point or none."
        )
    if "_" in name:  # which Python takes for a mark of thousands
        raise ValueError(name)
    return float(_FLAGS.get(name) or name.replace(",", "."))


def _are_lists(cells: set[str]) -> bool:
    """Among plain names, "[unknown]" is one more."""
    printed = sorted(filter(_PRINTED_LIST.fullmatch, cells))
    if printed and all(map(_RANGE.fullmatch, printed)):
        raise DataError(
            f"The label {printed[0]!r} could be a class's name, two classes or two numbers. "
            'Set label_type="class", "multilabel" or "regression".'
        )
    return len(printed) == len(cells) or not all(re.fullmatch(r"\[[^'\",\d]+\]", each) for each in printed)


def _unprinted(value: Any) -> Any:
    if isinstance(value, str) and (printed := _PRINTED_LIST.fullmatch(value.strip())):
        return ["".join(member) for member in _MEMBER.findall(printed[1] or printed[2] or "")]
    return value


def _label(value: Any) -> Label:
    if isinstance(value, list):
        return tuple(name for each in value if (name := _name(each)))
    if isinstance(value, dict | bytes):
        raise DataError(f"A label is a name, a number or a list, not {value!r:.60}. Map another column to 'label'.")
    return None if value is None else _name(value) or None


def _name(value: Any) -> str:
    text = nfc(str(value).strip())
    return f"{float(text):.1f}" if _SAVED_BY_NUMPY.fullmatch(text) and float(text).is_integer() else text
