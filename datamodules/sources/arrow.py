"""From Python values to Arrow, and from an Arrow table to a sample table."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.sources.naming import is_image_name, named_like, normalize_name
from datamodules.sources.text import well_formed
from datamodules.system.hashing import has_repeats
from datamodules.table import (
    Column,
    Embedded,
    Files,
    ImageColumn,
    JsonValues,
    Numbers,
    Table,
    Values,
    numbered,
    unique_ids,
)
from datamodules.table.columns import Arrow, Conversations, Rows, Tensors, as_text, is_text, without_dictionary
from datamodules.table.fields import ANSWER, ID, IMAGE, IMAGE_FIELDS, IMAGES, LABEL, MESSAGES, TEXT
from datamodules.table.image_lists import ImageLists
from datamodules.table.skipped import Skipped

LISTED = "the listed images"  # a field that becomes "images", or else "image"
_JSON = pa.json_()
_TURN_KEYS = ({"role", "content"}, {"from", "value"}, {"user", "assistant"})
_STARTS_A_TURN = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')
_DIGITS = re.compile(r":0(\d\d?)d$")
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


def to_arrow(values: list[Any]) -> pa.Array:
    """Objects, and values of mixed types, become JSON text, since Arrow would force one shape on them."""
    try:
        array = pa.array(values)
        if "struct" not in str(array.type):
            return array
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return _as_json(values)


def to_values(array: Arrow) -> list[Any]:
    """What `to_arrow` was given."""
    values: list[Any] = array.to_pylist()
    return [each and json.loads(each) for each in values] if array.type == _JSON else values


def dug(records: list[Any], path: str, head: str) -> list[Any]:
    """What lies at a dotted path in the records of the column `head`. Through a list, that is a list."""

    def dig(value: Any, keys: list[str]) -> Any:
        if isinstance(value, list) and keys:
            found = [dig(each, keys) for each in value]
            return [one for each in found for one in (each if isinstance(each, list) else [each])]
        if not keys:
            return value
        return dig(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None

    return [dig(each, path.removeprefix(f"{head}.").split(".")) for each in records]


def with_derived(arrays: Mapping[str, Arrow], names: Iterable[object]) -> dict[str, Arrow]:
    """With a column for each name that is a path into records, as "data.image", or a template, as "{id}_left.png"."""
    names = list(names)
    made = dict(arrays) if IMAGE in names or IMAGES in names else _with_one_image_column(arrays)
    for name in (name for name in names if isinstance(name, str) and name not in arrays):
        pieces = _TEMPLATE_FIELD.split(name)
        if len(pieces) > 1:
            cells = [_template_cells(field, arrays) for field in pieces[1::2]]
            if all(each is not None for each in cells):
                pieces[1::2] = cells
                made[name] = pc.binary_join_element_wise(*pieces, "")
        elif (head := name.partition(".")[0]) in arrays:
            made[name] = to_arrow(dug(to_values(arrays[head]), name, head))
    return made


def _with_one_image_column(arrays: Mapping[str, Arrow]) -> dict[str, Arrow]:
    """Where some rows have an "image" and the others a list of "images"."""
    if IMAGE not in arrays or IMAGES not in arrays or not arrays[IMAGE].null_count:
        return dict(arrays)
    pairs = list(zip(to_values(arrays[IMAGE]), to_values(arrays[IMAGES]), strict=True))
    if not any(isinstance(several, list) for _, several in pairs):
        return dict(arrays)
    lists = [several or (one if isinstance(one, list) else [one] if one else []) for one, several in pairs]
    return {name: array for name, array in arrays.items() if name != IMAGES} | {IMAGE: pa.array(lists)}


def _template_cells(field: str, arrays: Mapping[str, Arrow]) -> Arrow | None:
    """ "{id:06d}" pads a number with zeros."""
    digits = _DIGITS.search(field)
    name = normalize_name(_DIGITS.sub("", field))
    array = next((array for each, array in arrays.items() if normalize_name(each) == name), None)
    text = None if array is None else without_dictionary(array).cast(pa.string())
    return pc.utf8_lpad(text, int(digits[1]), "0") if digits and text is not None else text


def columns_behind(name: str) -> list[str]:
    """Those that a template or a dotted path is made from."""
    return _TEMPLATE_FIELD.findall(name) or ([name.partition(".")[0]] if "." in name else [])


def columns_in(name: str) -> list[str]:
    """Those that a template joins, or else the name itself."""
    return [_DIGITS.sub("", field) for field in _TEMPLATE_FIELD.findall(name)] or [name]


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Without copying, but for columns whose type differs between the tables."""
    kinds: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for field in table.schema:
            kinds.setdefault(field.name, set()).update(() if pa.types.is_null(field.type) else [field.type])
    for name, types in kinds.items():
        numeric = all(pa.types.is_integer(each) or pa.types.is_floating(each) for each in types)
        if len(types) > 1 and any(map(pa.types.is_dictionary, types)):
            return concatenate([_decoded(table, name) for table in tables])
        if len(types) > 1 and not numeric and not types <= {pa.string(), pa.large_string()}:
            tables = [_with_json(table, name) for table in tables]
    return pa.concat_tables(tables, promote_options="permissive")


def holds_images(array: Arrow) -> bool:
    kind = array.type
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    first = next((value for value in array.slice(0, 100).to_pylist() if value), None) if is_text(array) else None
    return kind in (pa.binary(), pa.large_binary()) or (first is not None and is_image_name(first.strip()))


def is_conversation(value: Any) -> bool:
    """By its keys. A CSV cell has it as JSON, and older `datasets` have a list for each key."""
    if isinstance(value, str):
        return _STARTS_A_TURN.match(value) is not None
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(keys <= first.keys() for keys in _TURN_KEYS)


def holds_conversations(array: Arrow) -> bool:
    return any(map(is_conversation, to_values(array.slice(0, 20))))


def holds_image_lists(array: Arrow) -> bool:
    is_nested = array.type == _JSON or pa.types.is_nested(array.type)
    if not is_nested or holds_images(array):
        return False
    return holds_images(flattened(array.slice(0, 100))[1])


def flattened(array: Arrow) -> tuple[Rows, Arrow]:
    """How many values each row has, and all of them. A row is a list, a lone value or blank."""
    if array.type == _JSON:
        lists = [each if isinstance(each, list) else [each] for each in to_values(array)]
        array = pa.array([[each if isinstance(each, str) else None for each in values] for values in lists])
    is_list = pa.types.is_nested(array.type) and not pa.types.is_struct(array.type)
    lengths = np.asarray(pc.list_value_length(array).fill_null(0)) if is_list else 1
    owners, values = np.repeat(np.arange(len(array)), lengths), pc.list_flatten(array) if is_list else array
    values = values.cast(pa.string()) if pa.types.is_null(values.type) else without_dictionary(values)
    kept = np.asarray(pc.not_equal(values, "").fill_null(False) if is_text(values) else values.is_valid())
    return np.bincount(owners[kept], minlength=len(array)), values if kept.all() else values.filter(kept)


def images_field(array: Arrow, counts: Rows, images: ImageColumn) -> dict[str, Column]:
    """Conversations that have one image each, and no list of it, have the usual field."""
    if (counts == 1).all() and not holds_image_lists(array):
        return {IMAGE: images}
    return {IMAGES: ImageLists.of(counts, images)}


def columns_of(
    arrays: Mapping[str, Arrow], where: str, root: str, stored: Collection[str], always_lists: bool = False
) -> dict[str, Column]:
    """A stream has `always_lists`, as its rows to come cannot be seen."""
    columns: dict[str, Column] = {}
    for field, array in arrays.items():
        if field == LISTED:
            counts, values = flattened(array)
            images = _stored(IMAGE, values, where, root)
            columns |= {IMAGES: ImageLists.of(counts, images)} if always_lists else images_field(array, counts, images)
        else:
            columns[field] = column_of(field, array, where, root, stored)
    return columns


def holds_tensors(array: Arrow) -> bool:
    kind = outer = getattr(array.type, "storage_type", array.type)
    while hasattr(kind, "value_field"):
        kind = kind.value_type
    return kind != outer and bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _stored(field: str, array: Arrow, where: str, root: str) -> ImageColumn:
    array = without_dictionary(array)
    if is_text(array):
        return Files(root, array)
    if not holds_images(array):
        raise DataError(f"{where}: the {field} column holds {array.type}, which is neither paths nor image bytes.")
    return Embedded.of(array, where, root)


def column_of(field: str, array: Arrow, where: str, root: str, stored: Collection[str] = IMAGE_FIELDS) -> Column:
    if field in stored:
        is_tensors = field not in IMAGE_FIELDS and holds_tensors(array)
        return Tensors(array) if is_tensors else _stored(field, array, where, root)
    values = _values(array)
    return Conversations(values) if field == MESSAGES and holds_conversations(array) else values


def _values(array: Arrow) -> Values:
    if array.type == _JSON:
        return JsonValues(pa.chunked_array([chunk.storage for chunk in pa.chunked_array(array).chunks], pa.string()))
    return Values(array)


def row_names(image: Column | None, split: str, count: int) -> Arrow:
    """What rows are called if they have no id: their image's path, or else their number."""
    if isinstance(image, Files):
        return image.paths.fill_null("") if image.paths.null_count else image.paths
    paths = image.stored_paths if isinstance(image, Embedded) else None
    return numbered(f"{split}/", count).array if paths is None or paths.null_count else paths


def sample_table(columns: Mapping[str, Column], names: Arrow, classes: Sequence[str] | None = None) -> Table:
    """`names` are the ids unless the columns have their own. A list of texts becomes a row for each."""
    columns = dict(columns)
    if isinstance(own := columns.pop(ID, None), Values):
        if own.array.null_count or pa.types.is_nested(own.array.type) or has_repeats(own.hashes):
            columns["source_id"] = own
        else:
            names = pa.array(map(str, own.take(np.arange(len(own))))) if isinstance(own, JsonValues) else own.array
    if classes is not None and isinstance(labels := columns.get(LABEL), Values):
        columns[LABEL] = by_class(labels, classes)
    if isinstance(texts := columns.get(TEXT), Values) and (isinstance(texts, JsonValues) or not is_text(texts.array)):
        lists = [_texts(value) for value in texts.take(np.arange(len(texts)))]
        if any(len(each) != 1 for each in lists):
            rows = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
            answers = _answers_to_each(columns, lists)
            columns, names = {name: column.gather(rows) for name, column in columns.items()} | answers, names.take(rows)
        columns[TEXT] = Values(pa.array([text for each in lists for text in each], pa.large_string()))
    ids, image = unique_ids(as_text(names)), columns.get(IMAGE)
    if isinstance(image, Files) and image.paths is ids.array:
        image.hashes = ids.hashes  # for ten million rows, this saves 80 MB
    return Table({ID: ids, **columns}, classes)


def _answers_to_each(columns: Mapping[str, Column], questions: list[list[str | None]]) -> dict[str, Column]:
    """If every row lists as many answers as questions, they belong together."""
    for name in named_like(ANSWER, columns)[:1]:
        lists = list(columns[name].take(np.arange(len(questions))))
        if all(isinstance(own, list) and len(own) == len(asked) for own, asked in zip(lists, questions, strict=True)):
            return {name: _values(to_arrow([answer for own in lists for answer in own]))}
    return {}


def complete_rows(table: Table, split: str, skipped: Skipped, needs_text: bool = True) -> Table:
    """Without the rows that lack a text or the path of an image. Data to predict on may lack a whole field."""
    for field, column in table.columns.items():
        if not (field == TEXT and needs_text) and not isinstance(column, Files):
            continue
        array = column.paths if isinstance(column, Files) else getattr(column, "array", None)
        if array is None or not array.null_count:
            continue
        missing = table.selected(np.asarray(array.is_null()))
        if missing.all() and field != IMAGE and split in ("test", "predict"):
            table = table.with_column(field, None)
            continue
        hint = "" if field == IMAGE else f' (columns={{"{field}": None}} does without it)'
        for index in np.flatnonzero(missing).tolist():
            skipped.reject(table.id(index), f"{table.where(index)}: the {field} is missing{hint}")
        table = table.select(np.flatnonzero(~missing))
    return table


def by_class(labels: Values, classes: Sequence[str]) -> Column:
    """Indices into the source's own classes: as they are if all are valid, and else as names, with -1 for missing."""
    if pa.types.is_integer(labels.array.type):
        numbers = np.asarray(labels.array.fill_null(-1), np.int64)
        if numbers.size and numbers.min() >= 0 and numbers.max() < len(classes):
            return Numbers(numbers)

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return [named(each) for each in value]
        return (classes[value] if 0 <= value < len(classes) else None) if isinstance(value, int) else value

    return column_of(LABEL, to_arrow([named(value) for value in labels.take(np.arange(len(labels)))]), "", "")


def _texts(value: Any) -> list[str | None]:
    values = [
        each.decode() if isinstance(each, bytes) else each for each in (value if isinstance(value, list) else [value])
    ]
    return [_text(each) for each in values] or [None]


def _text(value: Any) -> str | None:
    if isinstance(value, dict):
        keys = [key for key, each in value.items() if isinstance(each, str)]
        if len(keys) != 1:
            raise DataError(
                f"A caption is a record with {summarize(value)}, and not plainly one text. "
                'Name that with a dotted path, as in columns={"text": "sentences.raw"}.'
            )
        value = value[keys[0]]
    return None if value is None else well_formed(value) if isinstance(value, str) else json.dumps(value)


def _as_json(values: Iterable[Any]) -> pa.Array:
    texts = [None if value is None else json.dumps(value, default=str) for value in values]
    return pa.ExtensionArray.from_storage(_JSON, pa.array(texts, pa.string()))


def _decoded(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names:
        return table
    return table.set_column(table.column_names.index(name), name, without_dictionary(table[name]))


def _with_json(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names or table[name].type == _JSON:
        return table
    return table.set_column(table.column_names.index(name), name, _as_json(table[name].to_pylist()))
