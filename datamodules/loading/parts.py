"""Rows that are treated alike: one table, with its programs and the user's steps. A mixture has several."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from datamodules.cache.pixels import PixelCache
from datamodules.cache.seek import SeekIndexes
from datamodules.decode.arrays import decode_array
from datamodules.decode.images import ImageFormat
from datamodules.decode.masks import MaskFormat
from datamodules.language.conversations import as_messages, written_turns
from datamodules.loading.captions import Alternatives, CaptionSteps
from datamodules.loading.extra_fields import INDEX, geometry_fields
from datamodules.loading.followers import ObjectFormat, follower_readers
from datamodules.loading.images import Fetched, Formats, ImageBatch, Problems
from datamodules.loading.items import ItemReader, size_of_image_in
from datamodules.loading.kept import Progress
from datamodules.loading.mosaic import MosaicReader, tile_program
from datamodules.loading.reader import ImageReader
from datamodules.loading.targets import after_moves, places_in
from datamodules.system.hashing import Hashes, keyed
from datamodules.system.seeding import reseed
from datamodules.table import Arrays, Table
from datamodules.table.columns import Conversations, Rows
from datamodules.table.fields import ID, IMAGE, IMAGES, ITEM, LABEL, MESSAGES, OBJECTS, TEXT, Kind
from datamodules.table.samples import Columns, SampleImages
from datamodules.transforms.program import Program
from datamodules.transforms.registry import compiled_settings

OWN_STEPS, MIXTURES_STEPS = 2, 3  # keys that part these draws from the images', and from each other


@dataclass(frozen=True)
class UserSteps:
    """What the user does to a whole sample once its images are loaded. `sample_transforms` are by option."""

    target_transform: Callable[[Any], Any] | None = None
    sample_transforms: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return ["target_transform", *self.sample_transforms] if self.target_transform else list(self.sample_transforms)

    def __call__(self, sample: Any, seed: int, key: int) -> Any:
        if not self.names:
            return sample
        reseed(int(keyed(seed, key)[0]))
        if self.target_transform and isinstance(sample, Mapping) and LABEL in sample:
            sample = {**sample, LABEL: self.target_transform(sample[LABEL])}
        elif self.target_transform and isinstance(sample, tuple | list) and len(sample) > 1:
            sample = (sample[0], self.target_transform(sample[1]), *sample[2:])
        for name, transform in self.sample_transforms.items():
            before = places_in(sample)
            if (sample := transform(sample)) is None:
                raise TypeError(f"{name} returned None instead of the sample")
            sample = after_moves(sample, before, name) if before else sample
        return sample


class GivenTransforms:
    """The user's own objects, which the programs were compiled from."""

    def __init__(self, *transforms: Any) -> None:
        self._transforms, self._settings = transforms, compiled_settings(transforms)

    @property
    def have_changed(self) -> bool:
        return compiled_settings(self._transforms) != self._settings

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenTransforms, self._transforms


@dataclass(frozen=True, eq=False)
class Part:
    """There is a program for each bucket, or just one. A `lasting` table outlives its batch, unlike a stream's."""

    table: Table
    programs: tuple[Program, ...]
    image_format: ImageFormat
    mask_format: MaskFormat
    steps: UserSteps
    captions: CaptionSteps = field(default_factory=CaptionSteps)
    items: ItemReader | None = None
    given: GivenTransforms | None = None
    object_format: ObjectFormat = field(default_factory=ObjectFormat)
    extra_fields: Collection[str] = ()
    alternatives: Alternatives | None = None  # if a sample takes the plain values of any row with its image
    cache: PixelCache | None = None
    shared_as: str | None = None
    lasting: bool = True

    @property
    def user_code(self) -> list[str]:
        """What runs for each sample that is not ours. It may hold the GIL, or draw from global generators."""
        loading = [self.items.column.title] if self.items else self.programs[0].user_code
        return [*loading, *(["text_transform"] if self.captions.runs_user_code else []), *self.steps.names]

    @property
    def user_objects(self) -> list[Any]:
        """Those that worker processes have copies of."""
        return [
            self.programs[0].transforms,
            self.steps,
            self.captions.transforms,
            self.items and self.items.column.source,
        ]

    @cached_property
    def readers(self) -> list[dict[str, ImageReader]]:
        """For each bucket, by field."""
        return [{name: self._reader(name, program) for name in self.table.decoded} for program in self.programs]

    def _reader(self, name: str, program: Program) -> ImageReader:
        if program.mosaic:
            tiling = tile_program(program.mosaic, program)
            return MosaicReader(self.table, self._reader(name, tiling), tiling, program)
        column, is_image = self.table.decoded[name], name == IMAGE
        partners = [
            each for other, each in self.table.images.items() if other != IMAGE and not isinstance(each, Arrays)
        ]
        return ImageReader(
            column,
            Kind.IMAGE if is_image else self.table.fields[name].kind,
            program,
            self.image_format,
            self.mask_format,
            partners if is_image else (),
            follower_readers(self.table, self.image_format, self.object_format) if is_image else None,
            self.cache,
            self.lasting,
            self._shared_name(name),
            self._seek_indexes.get(name),
        )

    def _shared_name(self, field: str) -> str | None:
        column = self.table.decoded[field]
        return self.shared_as and f"{self.shared_as} {field} {len(column) and column.name(0)}"

    @cached_property
    def _seek_indexes(self) -> dict[str, SeekIndexes | None]:
        """By field; all the buckets share them."""
        return {
            name: self.cache.seek_indexes(len(column), self._shared_name(name))
            for name, column in self.table.decoded.items()
            if self.cache and self.lasting and (name == IMAGE or self.table.fields[name].kind is not Kind.MASK)
        }

    def formats(self, bucket: int) -> Formats | None:
        """Known if the kernel's output is final and of one size, so that parts may draw into one tensor."""
        program = self.programs[bucket]
        if not self.table.images or self.user_code or not program.fills_batches or not program.fixed_sizes:
            return None
        readers = self.readers[bucket]
        return None if readers[IMAGE].needs_each_sample else Formats.of(program.fixed_sizes, readers, program)

    @property
    def is_all_cached(self) -> bool:
        """And ready for the kernel, with nothing else to read. A stream's table has no rows, and so is not."""
        if not len(self.table) or self.table.arrays or self.captions:
            return False
        if len(self.programs) > 1 or self.formats(0) is None:
            return False
        rows = self.table.rows_at(np.arange(len(self.table)))
        return all(reader.are_all_cached(rows) for reader in self.readers[0].values())

    def with_table(self, table: Table) -> Self:
        """The same treatment for a table that lives for one batch."""
        table = replace(table, kinds=self.table.kinds)
        return replace(self, table=table, items=self.items and replace(self.items, table=table), lasting=False)

    def warm_up(self) -> None:
        """Compile and open what loading needs, before threads or processes each do so."""
        if self.readers[0] or self.programs[0].transforms:
            for pipeline in self.programs[0].pipelines:
                pipeline.warm_up()

    def image_batch(self, rows: Rows, seeds: Hashes, bucket: int, progress: Progress, fetched: Fetched) -> ImageBatch:
        if (lists := self.table.image_lists) is not None:
            counts = lists.counts[rows]
            places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            rows, seeds = lists.image_rows(rows), np.repeat(seeds, counts) ^ keyed(places, 0)
        return ImageBatch(self.readers[bucket], self.programs[bucket], rows, seeds, progress, fetched)

    def columns(
        self, rows: Rows, seeds: Hashes, bucket: int, images: ImageBatch, needed: Collection[str]
    ) -> tuple[Columns, Problems]:
        """The table's values around the `images` that have been loaded, or else the items with their transform."""
        table, (loaded, problems) = self.table, self._by_sample(rows, images)
        chosen = rows if self.alternatives is None else self.alternatives.chosen(rows, seeds)
        fields: dict[str, Any] = {}
        for name in (name for name in table.columns if name in needed and name != ITEM):
            if name in loaded:
                fields[name] = loaded[name]
            elif name in table.arrays:
                fields[name] = _each(
                    partial(self._array, name, images.fetched), table.arrays[name].name, problems, rows
                )
            elif name not in table.stored:
                fields[name] = table.columns[name].take(rows if name == ID else chosen)
        if table.objects is not None and (objects := fields.pop(OBJECTS, None)):
            fields |= {name: [each and each[name] for each in objects] for name in next(filter(None, objects), ())}
        if MESSAGES in fields and isinstance(table.columns[MESSAGES], Conversations):
            turns = written_turns(table, rows, fields[MESSAGES])
            fields[MESSAGES] = _each(
                lambda row, *written: as_messages(*written), self._sample_name, problems, rows, *turns
            )
        if self.captions and TEXT in fields:
            edit = self.captions
            fields[TEXT] = _each(
                lambda row, *own: edit(*own), self._sample_name, problems, rows, fields[TEXT], seeds.tolist()
            )
        columns, originals = Columns.of_fields(fields, len(rows)), images.originals
        if self.items is not None:
            columns = self._with_items(self.items, columns, rows, seeds, bucket, originals, problems)
        if extras := geometry_fields(self.extra_fields, self.programs[bucket], originals, seeds):
            columns = columns.with_fields(extras)
        return columns, problems

    def _by_sample(self, rows: Rows, images: ImageBatch) -> tuple[Mapping[str, Any], Problems]:
        if (lists := self.table.image_lists) is None:
            return images.values, dict(images.problems)
        ends, loaded = lists.counts[rows].cumsum().tolist(), list(images.values.get(IMAGE, ()))
        return (
            {IMAGES: [SampleImages(loaded[start:end]) for start, end in pairwise([0, *ends])]},
            {bisect_right(ends, place): problem for place, problem in images.problems.items()},
        )

    def _with_items(
        self, items: ItemReader, known: Columns, rows: Rows, seeds: Hashes, bucket: int, sizes: Rows, problems: Problems
    ) -> Columns:
        """If the extra fields need them, it fills in the `sizes` of their images."""

        def load(row: int, slot: int) -> Any:
            reseed(seed := int(seeds[slot]))
            item = items.read(row)
            if set(self.extra_fields) - {INDEX}:
                sizes[slot] = size_of_image_in(item)
            item = items.transformed(item, self.programs[bucket], seed)
            return item if items.column.whole else {**known.samples[slot], **item}

        samples = _each(load, items.column.name, problems, rows, range(len(rows)))
        return Columns.of_samples([{} if slot in problems else each for slot, each in enumerate(samples)])

    def _array(self, name: str, fetched: Fetched, row: int) -> Any:
        return decode_array(fetched.get((name, row)) or self.table.stored[name].read(row), name)

    def _sample_name(self, row: int) -> str:
        return f"sample {self.table.columns[ID].take(np.array([row]))[0]}"


def _each(
    make: Callable[..., Any], name: Callable[[int], str], problems: Problems, rows: Rows, *arguments: Sequence[Any]
) -> list[Any]:
    """What `make` gives for each row and its arguments, or else None, with a note in `problems`."""
    values: list[Any] = []
    for slot, (row, *own) in enumerate(zip(rows.tolist(), *arguments, strict=True)):
        try:
            values.append(make(row, *own))
        except Exception as error:
            values.append(None)
            problems[slot] = name(row), error
    return values
