"""Parquet manifests, with paths or with the images inside."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.decode.images import shape_or_zeros
from datamodules.errors import DataError
from datamodules.sources.arrow import concatenate, holds_images
from datamodules.sources.index import indexed
from datamodules.system.hashing import Hashes
from datamodules.system.storage import File, LocalFile, RemoteFile
from datamodules.table import Embedded
from datamodules.table.remote import RemoteParquet

_SMALL = 8 << 20  # bytes; a smaller file is read anew each time
_NULL = "__HIVE_DEFAULT_PARTITION__"  # in the name of the folder for rows without a value


class Parquet(NamedTuple):
    """`remote` has the image columns that stay where they are; `values` has them too, but empty."""

    values: pa.Table
    sizes: list[int]  # of each file, in rows
    remote: Mapping[str, RemoteParquet]
    class_names: Mapping[str, list[str]]


def is_parquet(file: File) -> bool:
    if isinstance(file, RemoteFile):
        return file.title.lower().endswith((".parquet", ".pq"))
    with file.open() as opened:
        return opened.read(4) == b"PAR1"


def read_parquet(files: Sequence[File]) -> Parquet:
    with ThreadPoolExecutor(8) as pool:
        footers = list(pool.map(_footer, files))
        schema = footers[0].schema.to_arrow_schema()
        distant = [file for file in files if isinstance(file, RemoteFile)]
        if distant and len(distant) < len(files):
            raise DataError("Give Parquet files that are all local, or all remote.")
        images = [field.name for field in schema if distant and holds_images(pa.nulls(0, field.type))]
        parts = [part for each in pool.map(partial(_values, left_out=images), files, footers) for part in each]
    values = concatenate(parts or [schema.empty_table().drop_columns(images)])

    rows = [footer.num_rows for footer in footers]
    class_names = [_class_names(footer.schema.to_arrow_schema()) for footer in footers]
    if odd := [file.title for file, each in zip(files, class_names, strict=True) if each != class_names[0]]:
        raise DataError(
            f"{odd[0]} numbers its classes otherwise than {files[0].title}. Join them with MixedDataModule."
        )
    groups = [
        (file, footer, at)
        for file, footer in zip(distant, footers, strict=False)
        for at in range(footer.num_row_groups)
    ]
    sizes = np.array([footer.row_group(at).num_rows for _, footer, at in groups], np.int64)
    group_of = np.repeat(np.arange(len(sizes)), sizes)
    within = np.arange(len(group_of)) - (sizes.cumsum() - sizes)[group_of]
    added = {name: pa.nulls(len(group_of), pa.binary()) for name in images}
    # A partitioned table keeps a column's values in the names of its folders.
    partitions = [dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", file.title)) for file in files]
    for name in sorted({name for each in partitions for name in each} - set(schema.names)):
        cells = [None if each.get(name, _NULL) == _NULL else unquote(each[name]) for each in partitions]
        added[name] = pa.array(cells, pa.string()).take(np.repeat(range(len(rows)), rows))
    for name, column in added.items():
        values = values.append_column(name, column) if values.num_columns else pa.table({name: column})
    return Parquet(
        values,
        rows,
        {name: RemoteParquet(name, groups, group_of, within, _survey) for name in images},
        class_names[0],
    )


def _open(file: File, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    source = pa.PythonFile(file.unbuffered(), "r") if isinstance(file, RemoteFile) else file.open()
    return pq.ParquetFile(source, metadata=footer, pre_buffer=False)


def _footer(file: File) -> pq.FileMetaData:
    file.stamp()  # of the file that this footer is from
    try:
        return _open(file).metadata
    except pa.ArrowException as error:
        raise DataError(f"{file.title} is not a whole Parquet file: {error}") from None


def _row_groups(file: File, footer: pq.FileMetaData, names: list[str]) -> Iterator[pa.Table]:
    reader = _open(file, footer)
    for at in range(footer.num_row_groups if names else 0):
        yield reader.read_row_group(at, names, use_threads=False)


def _values(file: File, footer: pq.FileMetaData, left_out: list[str]) -> list[pa.Table]:
    """Parquet cannot give one row without unpacking many, so a large file is unpacked once, into an index."""
    names = [name for name in footer.schema.to_arrow_schema().names if name not in left_out]
    read = partial(_row_groups, file, footer, names)
    size = sum(footer.row_group(at).total_byte_size for at in range(footer.num_row_groups))
    return list(read()) if size < _SMALL and isinstance(file, LocalFile) else indexed(file, names, read)


def _survey(file: RemoteFile, footer: pq.FileMetaData, name: str) -> Hashes:
    def read() -> Iterator[pa.Table]:
        for group in _row_groups(file, footer, [name]):
            images = Embedded.of(group[0], "")
            shapes = [shape_or_zeros(each.as_py() or b"") for each in images.content]
            yield pa.table({name: np.column_stack([images.hashes, np.array(shapes, np.uint64).reshape(-1, 3)]).ravel()})

    return np.concatenate([part[0].to_numpy() for part in indexed(file, ("survey", name), read)]).reshape(-1, 4)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Those that the `datasets` library keeps in the files that it writes."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: names for name, feature in features.items() if (names := _names_in(feature))}


def _names_in(feature: object) -> list[str] | None:
    """Of a ClassLabel, or of a list of them in any of the library's spellings."""
    if isinstance(feature, list):
        return _names_in(feature[0])
    if not isinstance(feature, dict):
        return None
    return feature["names"] if feature.get("_type") == "ClassLabel" else _names_in(feature.get("feature"))
