"""The arguments that say which columns and rows of a source to use, and `filters` at work."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datamodules.errors import DataError, OptionError, suggest
from datamodules.labels.raw_labels import NUMBER
from datamodules.sources import arrow
from datamodules.sources.naming import ColumnMap, assign, conventional, named_like, normalize_name
from datamodules.system.hashing import has_repeats
from datamodules.table import Column, Files, Table, Values
from datamodules.table.columns import Arrow, Rows, is_text, without_dictionary
from datamodules.table.fields import ANSWER, ID, IMAGE, IMAGE_FIELDS, IMAGES, MESSAGES, TEXT

log = logging.getLogger(__name__)

Condition = tuple[str, str, Any]
_ROW = "number of the row"
_EXAMPLE = 'such as [("score", ">", 0.3)]'


@dataclass(frozen=True)
class Selection:
    """`columns`, `pattern` and `filters` are the user's. The `stored` fields are files or members, read when needed.

    Those that are `arrays` need no image. With `prompts`, each caption may be an answer with a row of its own.
    """

    columns: Mapping[str, Any] = field(default_factory=dict)
    pattern: str | None = None
    filters: Sequence[Any] | None = None
    stored: Collection[str] = IMAGE_FIELDS
    arrays: Collection[str] = ()
    needs_text: bool = True
    prompts: Sequence[str] | None = None  # for every image
    captions_are_answers: bool = False
    learns_captions: bool = False  # a processor will make labels of them, in training or validation

    def assign(self, arrays: Mapping[str, Arrow], columns: ColumnMap, where: str) -> dict[str, str]:
        """The source of each field. Conversations, lists of images and arrays are told by their values."""
        free = [name for name in arrays if name not in columns.values()]
        told = {name: name for name in self.stored if name not in (*IMAGE_FIELDS, *columns) and name in free}
        turns = (name for name in named_like(MESSAGES, free) if arrow.holds_conversations(arrays[name]))
        if MESSAGES not in columns and (name := next(turns, None)):
            told[MESSAGES] = name
        given: dict[str, str | None] = {**told, **columns}
        listed = given.pop(IMAGES, None)
        may_lack_images = given.get(MESSAGES) or not given.keys().isdisjoint(self.arrays)
        if listed is None:
            mapped = [name for name in arrays if normalize_name(name) == normalize_name(str(given.get(IMAGE)))]
            single = mapped if IMAGE in given else [name for name in named_like(IMAGE, free) if name not in told]
            several = [] if IMAGE in given or IMAGES in columns else named_like(IMAGES, free)
            if given.get(MESSAGES):
                listed = next(iter(single + several), None)
            else:
                listed = next((name for name in single[:1] or several if arrow.holds_image_lists(arrays[name])), None)
        if listed is not None:
            given |= {IMAGE: None, arrow.LISTED: listed}
        elif may_lack_images and not any(arrow.holds_images(arrays[name]) for name in free if name not in told):
            given.setdefault(IMAGE, None)
        sources = assign(arrays, given, lambda name: arrow.holds_images(arrays[name]), where)
        is_prompt = TEXT not in columns and normalize_name(sources.get(TEXT, "")).startswith("prompt")
        if is_prompt and self.learns_captions and MESSAGES not in sources and not named_like(ANSWER, sources):
            raise DataError(
                f"{where} has the column {sources[TEXT]!r} and no answers, so the model would learn to write that. "
                f'Name the answers, as in columns={{"answer": "output"}}, '
                f'or confirm with columns={{"text": "{sources[TEXT]}"}}.'
            )
        return sources

    def has_samples(self, fields: Collection[str]) -> bool:
        """Whether there are images, or else something that may do without."""
        return not {IMAGE, IMAGES, arrow.LISTED, MESSAGES, *self.arrays}.isdisjoint(fields)

    def table(self, columns: dict[str, Column], names: Arrow, classes: Sequence[str] | None, split: str) -> Table:
        """With a row for each of the prompts. The data's own captions pass through as "source_text"."""
        if self.prompts is None:
            return arrow.sample_table(columns, names, classes)
        if MESSAGES in columns:
            raise OptionError("prompts has no effect on conversations. Leave it out.")
        if TEXT in columns and self.captions_are_answers and split != "predict":
            by_caption = arrow.sample_table(columns, names)
            columns = dict(by_caption.columns)
            columns["source_text"], names = columns.pop(TEXT), cast(Values, columns.pop(ID)).array
        elif TEXT in columns:
            columns, names = _with_captions_aside(columns, names)
        texts = Values(pa.repeat(pa.scalar(list(self.prompts)), len(names)))
        return arrow.sample_table({**columns, TEXT: texts}, names, classes)

    def may_drop_rows(self, names: Collection[str]) -> bool:
        return bool(self.filters) or "status" in names

    def kept_rows(self, columns: Mapping[str, Column], split: str, where: str) -> Rows | None:
        """None is all. Rows that img2dataset marks as failed have no image, and are left out."""
        passing, status = self._passing(columns, split, where), self._status(columns)
        if status is None or not len(failed := np.flatnonzero(pc.starts_with(status, "failed_to_").fill_null(False))):
            return passing
        log.info("Leaving out %d rows of %s that img2dataset marks as failed.", len(failed), where)
        return np.setdiff1d(np.arange(len(status)) if passing is None else passing, failed)

    def _status(self, columns: Mapping[str, Column]) -> Arrow | None:
        records = columns.get("json")
        first = records.take(np.arange(1))[0] if isinstance(records, Values) and len(records) else None
        status = self._array("json.status" if isinstance(first, dict) and "status" in first else "status", columns)
        return status if status is not None and is_text(status := without_dictionary(status)) else None

    def _passing(self, columns: Mapping[str, Column], split: str, where: str) -> Rows | None:
        """None without filters. Data to test or predict on may lack all the columns that they name."""
        if not self.filters:
            return None
        alternatives = _alternatives(self.filters)
        operands = {name: value for each in alternatives for name, _, value in each}
        found = {name: self._array(name, columns) for name in operands}
        absent = [name for name, array in found.items() if array is None]
        if len(absent) == len(found) and split in ("test", "predict"):
            return None
        if absent:
            raise OptionError(f"{where} has no column {absent[0]!r} to filter by. {suggest(absent[0], columns)}")
        arrays = {name: _comparable(array, operands[name], f"{where}: {name!r}") for name, array in found.items()}
        table = pa.table(arrays | {_ROW: np.arange(len(next(iter(arrays.values()))))})
        try:
            return np.asarray(table.filter(pq.filters_to_expression(alternatives))[_ROW])
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise OptionError(f"filters={self.filters} does not suit {where}: {error}") from None

    def filtered(
        self, columns: dict[str, Column], names: Arrow, split: str, where: str
    ) -> tuple[dict[str, Column], Arrow]:
        """`names` are what the rows are called."""
        if (rows := self.kept_rows(columns, split, where)) is None:
            return columns, names
        if not len(rows):
            cause = f"passes filters={self.filters}" if self.filters else "was downloaded"
            raise DataError(f"No row of {where} {cause}.")
        return {name: column.gather(rows) for name, column in columns.items()}, names.take(rows)

    def _array(self, name: str, columns: Mapping[str, Column]) -> Arrow | None:
        """A column goes by the source's name for it, or its field's, or a dotted path into it."""
        present = {normalize_name(each): column for each, column in columns.items()}
        mapped = (each for each, source in self.columns.items() if normalize_name(str(source)) == normalize_name(name))
        spellings = (*mapped, f"source_{name}", name, conventional(name) or name)
        column = next((present[key] for each in spellings if (key := normalize_name(each)) in present), None)
        if isinstance(column, Files):
            return column.paths
        if isinstance(column, Values):
            return column.array if type(column) is Values else arrow.to_arrow(column.take(np.arange(len(column))))
        head = name.partition(".")[0]
        if not isinstance(records := columns.get(head), Values):
            return None
        dug = arrow.to_arrow(arrow.dug(records.take(np.arange(len(records))), name, head))
        return dug if dug.null_count < len(dug) else None


def _with_captions_aside(columns: dict[str, Column], names: Arrow) -> tuple[dict[str, Column], Arrow]:
    """Rows that differ only in their caption, as COCO's do, become one with a list of them."""
    others = {name: column for name, column in columns.items() if name != TEXT}
    if not {IMAGE} <= others.keys() <= {IMAGE, "image_id"} or not has_repeats(columns[IMAGE].hashes):
        return {**others, "source_text": columns[TEXT]}, names
    rows: dict[int, list[int]] = {}
    for row, image in enumerate(columns[IMAGE].hashes.tolist()):
        rows.setdefault(image, []).append(row)
    captions = columns[TEXT].take(np.arange(len(columns[TEXT])))
    first = np.array([each[0] for each in rows.values()])
    lists = Values(pa.array([[captions[row] for row in each] for each in rows.values()]))
    return {name: column.gather(first) for name, column in others.items()} | {"source_text": lists}, names.take(first)


def _alternatives(filters: Any) -> list[list[Condition]]:
    """All the conditions of one of these lists must hold."""

    def are_conditions(given: Any) -> bool:
        return isinstance(given, list | tuple) and all(
            isinstance(each, list | tuple) and len(each) == 3 and isinstance(each[1], str) for each in given
        )

    lists = [filters] if are_conditions(filters) else filters
    if not isinstance(lists, list | tuple) or not all(each and are_conditions(each) for each in lists):
        raise OptionError(f"filters must be a list of conditions, {_EXAMPLE}, not {filters!r}.")
    alternatives: list[list[Condition]] = [[] for _ in lists]
    for conditions, given in zip(alternatives, lists, strict=True):
        for name, operator, value in given:
            if operator in ("in", "not in") and not isinstance(value, list | tuple | set):
                raise OptionError(f"filters needs a list after {operator!r}, such as [{value!r}].")
            if operator == "not in":  # a blank is in no list, but it equals nothing either
                conditions.append((str(name), "!=", next(iter(value), "")))
            conditions.append((str(name), operator, value))
    return alternatives


def _comparable(array: Arrow, operand: Any, what: str) -> Arrow:
    """A CSV file's cells are text, so they take the type of what they are compared with. A blank passes no test."""
    array = without_dictionary(array)
    example = next(iter(operand), None) if isinstance(operand, list | tuple | set) else operand
    if pa.types.is_floating(array.type):
        return pc.if_else(pc.is_nan(array), None, array)
    if not is_text(array):
        return array
    cells = pc.utf8_trim_whitespace(array)
    if isinstance(example, bool):
        return pc.if_else(pc.equal(cells, ""), None, pc.is_in(pc.utf8_lower(cells), pa.array(["true", "1"])))
    if not isinstance(example, Real):
        return pc.if_else(pc.equal(cells, ""), None, cells)
    are_numbers = pc.match_substring_regex(cells, f"^({NUMBER.pattern})$")
    if not pc.any(are_numbers).as_py():
        raise OptionError(f"{what} holds text, such as {cells[0].as_py()!r}, but filters compares it with {example}.")
    return pc.if_else(are_numbers, cells, None).cast(pa.float64())
