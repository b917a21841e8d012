"""Rows that are treated alike: one table, with its programs and the user's steps. A mixture has several."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from datamodules.cache.pixels import PixelCache
from datamodules.decode.arrays import decode_array
from datamodules.decode.images import ImageFormat
from datamodules.decode.masks import MaskFormat
from datamodules.loading.followers import ObjectFormat, follower_readers
from datamodules.loading.images import Formats, Problems
from datamodules.loading.items import ItemReader
from datamodules.loading.mosaic import MosaicReader, tile_program
from datamodules.loading.reader import ImageReader
from datamodules.loading.text import with_dropout
from datamodules.system.hashing import Hashes, keyed
from datamodules.system.seeding import reseed
from datamodules.table import Arrays, Table
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, ITEM, LABEL, OBJECTS, TEXT, Kind
from datamodules.table.samples import Columns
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
            if (sample := transform(sample)) is None:
                raise TypeError(f"{name} returned None instead of the sample")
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
    prompt_dropout: float = 0.0
    items: ItemReader | None = None
    given: GivenTransforms | None = None
    object_format: ObjectFormat = field(default_factory=ObjectFormat)
    cache: PixelCache | None = None
    shared_as: str | None = None
    lasting: bool = True

    @property
    def user_code(self) -> list[str]:
        """What runs for each sample that is not ours. It may hold the GIL, or draw from global generators."""
        loading = [self.items.column.title] if self.items else self.programs[0].user_code
        return [*loading, *self.steps.names]

    @property
    def user_objects(self) -> list[Any]:
        """Those that worker processes have copies of."""
        return [self.programs[0].transforms, self.steps, self.items and self.items.column.source]

    @cached_property
    def readers(self) -> list[dict[str, ImageReader]]:
        """For each bucket, by field."""
        return [{name: self._reader(name, program) for name in self.table.images} for program in self.programs]

    def _reader(self, name: str, program: Program) -> ImageReader:
        if program.mosaic:
            tiling = tile_program(program.mosaic, program)
            return MosaicReader(self.table, self._reader(name, tiling), tiling, program)
        column, is_image = self.table.images[name], name == IMAGE
        partners = [
            each for other, each in self.table.images.items() if other != IMAGE and not isinstance(each, Arrays)
        ]
        return ImageReader(
            column,
            self.table.fields[name].kind,
            program,
            self.image_format,
            self.mask_format,
            partners if is_image else (),
            follower_readers(self.table, self.image_format, self.object_format) if is_image else None,
            self.cache,
            self.lasting,
            self.shared_as and f"{self.shared_as} {name} {column.name(0)}",
        )

    def formats(self, bucket: int) -> Formats | None:
        """Known if the kernel's output is final and of one size, so that parts may draw into one tensor."""
        program = self.programs[bucket]
        if not self.table.images or self.user_code or not program.fills_batches or not program.fixed_sizes:
            return None
        readers = self.readers[bucket]
        return None if readers[IMAGE].needs_each_sample else Formats.of(program.fixed_sizes, readers, program)

    def with_table(self, table: Table) -> Self:
        """The same treatment for a table that lives for one batch."""
        table = replace(table, kinds=self.table.kinds)
        return replace(self, table=table, items=self.items and replace(self.items, table=table), lasting=False)

    def warm_up(self) -> None:
        """Compile and open what loading needs, before threads or processes each do so."""
        if self.readers[0] or self.programs[0].transforms:
            for pipeline in self.programs[0].pipelines:
                pipeline.warm_up()

    def columns(
        self, rows: Rows, seeds: Hashes, bucket: int, images: Mapping[str, Any], needed: Collection[str]
    ) -> tuple[Columns, Problems]:
        """The table's values around the `images` that have been loaded, or else the items with their transform."""
        fields: dict[str, Any] = {
            name: images[name] if name in images else column.take(rows)
            for name, column in self.table.columns.items()
            if name in needed and name != ITEM and (name in images or name not in self.table.stored)
        }
        problems: Problems = {}
        for name in (name for name in needed if self.table.fields[name].kind is Kind.ARRAY):
            fields[name] = self._arrays(name, rows, problems)
        if self.table.objects is not None and (objects := fields.pop(OBJECTS, None)):
            fields |= {name: [each and each[name] for each in objects] for name in next(filter(None, objects), ())}
        if self.prompt_dropout and TEXT in fields:
            fields[TEXT] = with_dropout(fields[TEXT], seeds, self.prompt_dropout)
        known = Columns.of_fields(fields, len(rows))
        if self.items is None:
            return known, problems
        samples: list[Any] = [{}] * len(rows)
        for slot, (row, seed) in enumerate(zip(rows.tolist(), seeds.tolist(), strict=True)):
            try:
                reseed(seed)
                item = self.items.transformed(self.items.read(row), self.programs[bucket], seed)
                samples[slot] = item if self.items.column.whole else {**known.samples[slot], **item}
            except Exception as error:
                problems[slot] = self.items.column.name(row), error
        return Columns.of_samples(samples), problems

    def _arrays(self, name: str, rows: Rows, problems: Problems) -> list[Any]:
        column, arrays = self.table.stored[name], list[Any]()
        for slot, row in enumerate(rows.tolist()):
            try:
                arrays.append(decode_array(column.read(row), name))
            except Exception as error:
                arrays.append(None)
                problems[slot] = column.name(row), error
        return arrays
