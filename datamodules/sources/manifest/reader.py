"""Manifests: files that list images, each with a label, a caption or a partner."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.options import LabelType
from datamodules.sources import arrow, naming
from datamodules.sources.index import indexed
from datamodules.sources.manifest import paths as manifest_paths
from datamodules.sources.manifest.delimited import read_delimited
from datamodules.sources.manifest.dialect import is_wordy
from datamodules.sources.manifest.json_records import read_json
from datamodules.sources.manifest.label_columns import with_label_of
from datamodules.sources.manifest.parquet import is_parquet, read_parquet
from datamodules.sources.naming import ColumnMap
from datamodules.sources.text import ENCODING, Chunk, read_text
from datamodules.system.hashing import has_repeats
from datamodules.system.storage import File, RemoteFile
from datamodules.table import Column, Files, Table, Values
from datamodules.table.columns import Arrow, is_text
from datamodules.table.fields import ID, IMAGE, IMAGE_FIELDS, LABEL, TEXT
from datamodules.table.skipped import Skipped

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".json")

_LINE = "line of the manifest"
_SMALL = 4 << 20  # bytes; a smaller manifest is read anew each time
_WORDS_IN_A_SENTENCE = 5  # in lower case; such a text is a caption even if it repeats
_FEW_ROWS = 3  # may well be of so many classes
_CELLS_TO_LOOK_AT = 2000  # enough for class names to repeat
_WHOLE, _DECIMAL = r"^\s*-?(0|[1-9]\d{0,17})\s*$", r"^\s*-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d+)?\s*$"


@dataclass(frozen=True)
class Manifest:
    """The files of one split. Paths start from `root`, or else from each file's own folder; `folder` holds all."""

    files: Sequence[File]
    folder: str
    split: str
    root: Path | None = None
    columns: ColumnMap | None = None
    encoding: str = ENCODING
    prompts: Sequence[str] | None = None  # for every image
    label_type: LabelType | None = None

    @property
    def _title(self) -> str:
        return self.files[0].title if len(self.files) == 1 else summarize(file.title for file in self.files)

    @property
    def _root(self) -> Path:
        return self.root or Path(self.folder)

    @property
    def _label_columns(self) -> list[str]:
        """If the label is several."""
        given: object = (self.columns or {}).get(LABEL)
        return list(map(str, given)) if isinstance(given, Sequence) and not isinstance(given, str) else []

    @property
    def _columns(self) -> ColumnMap:
        """Each field's one column."""
        return {**(self.columns or {}), **({LABEL: None} if self._label_columns else {})}

    def index(self) -> None:
        """Do the slow part of reading, which later runs find done."""
        if is_parquet(self.files[0]):
            read_parquet(self.files)
        else:
            for file in self.files:
                self._parts(file)

    def read(self, skipped: Skipped) -> Table:
        columns, classes = self._from_parquet() if is_parquet(self.files[0]) else (self._from_text(), None)
        has_any = not {*map(naming.normalize_name, columns)}.isdisjoint(map(naming.normalize_name, self._label_columns))
        if has_any or (self._label_columns and self.split in ("train", "val")):
            columns, classes = with_label_of(columns, self._label_columns, self.label_type, self._title)
        if self.prompts is not None and TEXT in columns:
            columns = _with_captions_aside(columns)
        image = columns[IMAGE]
        names = arrow.row_names(image, self.split, len(image))
        if self.prompts is not None:
            columns[TEXT] = Values(pa.repeat(pa.scalar(list(self.prompts)), len(image)))
        return arrow.complete_rows(arrow.sample_table(columns, names, classes), self.split, skipped)

    def _from_parquet(self) -> tuple[dict[str, Column], list[str] | None]:
        values, sizes, remote, class_names = read_parquet(self.files)
        for name, head in self._dotted(values.column_names).items():
            values = values.append_column(name, arrow.to_arrow(arrow.dug(values[head].to_pylist(), name, head)))
        sources = self._assign({name: values[name] for name in values.column_names}, self._title)
        columns: dict[str, Column] = {}
        for field, name in sources.items():
            if name in remote:
                columns |= {field: remote[name]} if field in IMAGE_FIELDS else {}
            elif field in IMAGE_FIELDS and not _is_embedded(values[name]):
                paths = [
                    self._paths(part, file) for file, part in zip(self.files, _cut(values[name], sizes), strict=True)
                ]
                columns[field] = self._files(paths, None, bare=not all(map(manifest_paths.have_suffixes, paths)))
            else:
                columns[field] = arrow.column_of(field, values[name], self._title, str(self._root))
        return columns, class_names.get(sources.get(LABEL, ""))

    def _from_text(self) -> dict[str, Column]:
        by_file = [list(self._parts(file)) for file in self.files]
        parts, sizes = list(chain(*by_file)), [sum(map(len, each)) for each in by_file]
        if not parts:
            raise DataError(f"{self._title} lists no images.")
        notes = {note for part in parts for note in part.schema.metadata or ()}
        table = arrow.concatenate(parts)
        for field, name in self._columns.items():
            is_empty = field in table.column_names and table[field].null_count == len(table)
            if is_empty and "." in str(name) and self.split in ("train", "val"):
                raise DataError(f"No record of {self._title} has a value at {name!r}. Check that path in columns=.")
        lines = table[_LINE] if _LINE in table.column_names else None
        columns: dict[str, Column] = {}
        for name in (name for name in table.column_names if name != _LINE):
            if name in IMAGE_FIELDS:
                columns[name] = self._files(_cut(table[name], sizes), lines, bare=name.encode() in notes)
            else:
                untyped = b"untyped" in notes and name not in (ID, LABEL, TEXT)
                columns[name] = arrow.column_of(name, _typed(table[name]) if untyped else table[name], self._title, "")
        return columns

    def _parts(self, file: File) -> Iterable[pa.Table]:
        if isinstance(file, RemoteFile):
            raise DataError(f"{file.title}: of manifests, only Parquet can be remote. Download it.")
        read = partial(self._tables, file)
        if os.path.getsize(file.title) < _SMALL:
            return read()
        return indexed(file, (self.root, self.columns, self.split, self.encoding), read)

    def _tables(self, file: File) -> Iterator[pa.Table]:
        """The records under their fields' names. Notes say which fields have paths without an extension."""
        path = Path(file.title)
        is_json = re.match(r'\s*(\{|\[\s*[\[{"\]])', read_text(path, self.encoding, 4096))
        # A number counts columns, so a cell that has it is no sign of a header.
        header = [
            *(each for each in self._columns.values() if isinstance(each, str)),
            *self._label_columns,
            "source",
            "image_id",
        ]
        place = str(self._columns.get(IMAGE))
        path_first = not place.isdigit() or place == "0"
        sources: dict[str, str] = {}
        folders: str | None = None
        for chunk in (
            read_json(path, self.encoding) if is_json else read_delimited(path, self.encoding, header, path_first)
        ):
            for name, head in self._dotted(chunk.columns).items():
                chunk.columns[name] = arrow.dug(chunk.columns[head], name, head)
            arrays = {name: arrow.to_arrow(values) for name, values in chunk.columns.items()}
            if not arrays.keys() <= set(sources.values()):
                sources = self._assign(arrays, str(path)) if chunk.named else self._by_position(chunk, arrays, path)
                folders = folders or manifest_paths.folder_column(
                    chunk.columns, sources[IMAGE], self.root or path.parent
                )
            named = {field: arrays[name] for field, name in sources.items() if name in arrays and name != folders}
            if folders in arrays:
                named[IMAGE] = pc.binary_join_element_wise(arrays[folders], named[IMAGE], "/", null_handling="skip")
            notes = {} if is_json else {"untyped": ""}
            for field in named.keys() & IMAGE_FIELDS:
                named[field] = self._paths(named[field], file)
                notes |= {} if manifest_paths.have_suffixes(named[field]) else {field: ""}
            if chunk.lines is not None:
                named[_LINE] = pa.array(chunk.lines, pa.uint32())
            yield pa.table(named, metadata=notes)

    def _dotted(self, present: Collection[str]) -> dict[str, str]:
        """The mapped names that are paths into a column of records, with that column."""
        names = (name for name in self._columns.values() if isinstance(name, str) and name not in present)
        return {name: head for name in names if (head := name.partition(".")[0]) in present}

    def _assign(
        self, arrays: Mapping[str, Arrow], where: str, guesses: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        columns = {**(guesses or {}), **naming.for_split(self._columns, arrays, self.split)}
        sources = naming.assign(arrays, columns, lambda name: arrow.holds_images(arrays[name]), where)
        if IMAGE not in sources:
            raise DataError(
                f"{where} has no column that is plainly the image, among {summarize(arrays, 20)}. "
                'Name it, as in columns={"image": "photo"}.'
            )
        return sources

    def _by_position(self, chunk: Chunk, arrays: Mapping[str, Arrow], path: Path) -> dict[str, str]:
        """Without a header there may be a path, and a label or a caption. More takes a `columns` mapping."""
        mapped = {*map(str, self._columns.values()), *self._label_columns}
        unmapped = sorted(
            (name for name in arrays if name not in mapped), key=lambda name: not arrow.holds_images(arrays[name])
        )
        guesses = {} if IMAGE in (self.columns or {}) or not unmapped else {IMAGE: unmapped.pop(0)}
        if unmapped and not mapped - set(guesses.values()) - {str((self.columns or {}).get(IMAGE))}:
            if len(unmapped) > 1 or arrow.holds_images(arrays[unmapped[0]]):
                raise DataError(
                    f"{path} has {len(arrays)} columns and no header. Add a header, or say which is which, counting "
                    'from 0: columns={"image": 0, "mask": 1}.'
                )
            guesses[_text_or_label(chunk.columns[unmapped[0]], unmapped[0], path)] = unmapped[0]
        return self._assign(arrays, str(path), guesses)

    def _files(self, paths: Sequence[Arrow], lines: Arrow | None, bare: bool) -> Files:
        """From the paths in each of the files."""
        root, parts = self._root, []
        for file, written in zip(self.files, paths, strict=True):
            manifest = Path(file.title)
            candidates = [self.root] if self.root else manifest_paths.likely_folders(manifest)
            start, found = manifest_paths.locate(written, candidates, bare)
            root = start if len(self.files) == 1 and candidates[0] == root else root
            parts.append(manifest_paths.rebased(found, start, root))
        joined = parts[0] if len(parts) == 1 else pa.chunked_array([chunk for part in parts for chunk in part.chunks])
        files = Files(str(root), joined, self._title, lines)
        files = manifest_paths.with_suffixes(files) if bare else files
        manifest_paths.check_some_exist(files)
        return files

    def _paths(self, written: Arrow, file: File) -> Arrow:
        return manifest_paths.tidy(written, self.root or Path(file.title).parent, file.title)


def _with_captions_aside(columns: dict[str, Column]) -> dict[str, Column]:
    """As "source_text". Rows that differ only in their caption, as COCO's do, become one with a list of them."""
    others = {name: column for name, column in columns.items() if name != TEXT}
    if not others.keys() <= {IMAGE, "image_id"} or not has_repeats(columns[IMAGE].hashes):
        return {**others, "source_text": columns[TEXT]}
    rows: dict[int, list[int]] = {}
    for row, image in enumerate(columns[IMAGE].hashes.tolist()):
        rows.setdefault(image, []).append(row)
    captions = columns[TEXT].take(np.arange(len(columns[TEXT])))
    first = np.array([each[0] for each in rows.values()])
    lists = Values(pa.array([[captions[row] for row in each] for each in rows.values()]))
    return {name: column.gather(first) for name, column in others.items()} | {"source_text": lists}


def _cut(array: Arrow, sizes: Sequence[int]) -> list[Arrow]:
    return [array.slice(start, size) for start, size in zip(accumulate([0, *sizes]), sizes, strict=False)]


def _is_embedded(array: Arrow) -> bool:
    return not is_text(array) and arrow.holds_images(array)


def _text_or_label(values: list[object], position: str, path: Path) -> str:
    if _are_captions(values):
        return TEXT
    phrases = {each for each in values[:_CELLS_TO_LOOK_AT] if isinstance(each, str) and " " in each.strip()}
    if len(phrases) == len(values[:_CELLS_TO_LOOK_AT]) > _FEW_ROWS:
        raise DataError(
            f"{path} has no header, and no two of its images share a label, such as {values[0]!r}. "
            f'Say what those are: columns={{"text": {position}}}, or columns={{"label": {position}}}, '
            'with label_type="multilabel" for tags.'
        )
    return LABEL


def _are_captions(values: list[object]) -> bool:
    texts = [each for value in values[:_CELLS_TO_LOOK_AT] for each in (value if isinstance(value, list) else [value])]
    wordy = [text for text in texts if isinstance(text, str) and is_wordy(text)]
    sentences = [text for text in wordy if sum(map(str.islower, text.split())) >= _WORDS_IN_A_SENTENCE]
    return 2 * max(len(set(wordy)), len(sentences)) > len(texts)


def _typed(cells: Arrow) -> Arrow:
    """A column of CSV cells as numbers if that loses nothing, as it would of "007". A blank among them is NaN."""
    for pattern, kind in ((_WHOLE, pa.int64()), (rf"{_DECIMAL}|^\s*$", pa.float64())):
        if is_text(cells) and all(
            pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (cells[:1], cells)
        ):
            trimmed = pc.utf8_trim_whitespace(cells)
            blank = pc.equal(trimmed, "")
            return cells if pc.all(blank).as_py() else pc.if_else(blank, "nan", trimmed).cast(kind)
    return cells
