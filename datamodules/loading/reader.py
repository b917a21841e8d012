"""One column of images under a program: finds each picture in the cache, or else decodes it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import torch

from datamodules.cache.pixels import PixelCache
from datamodules.cache.seek import SeekIndexes
from datamodules.decode.images import ImageFormat, decode, image_size, seekable_size, stored_size_and_orientation
from datamodules.decode.jpeg_crop import NO_MARKS, Marks
from datamodules.decode.masks import MaskFormat
from datamodules.decode.orientation import keeps_shape
from datamodules.errors import OptionError
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import Indices, Move
from datamodules.kernel.passes import MOST_REDUCTION, Pass, split_into_passes
from datamodules.kernel.picture import Box, Picture, Size, stacked_layouts
from datamodules.kernel.steps import Drawer, Output, Parameters, Step, cacheable_steps
from datamodules.loading.followers import FollowerReader
from datamodules.loading.kept import KeptPictures, Located, Progress
from datamodules.table import Arrays, ImageColumn
from datamodules.table.fields import Kind
from datamodules.transforms.following import Followers
from datamodules.transforms.motions import Follower
from datamodules.transforms.program import Program

Format = tuple[tuple[int, ...], torch.dtype]  # an image's shape and type
Passes = tuple[Pass, ...]
Opened = tuple[Picture, list[Passes]]  # a picture, and the passes that each pipeline still has to make

ReadFollowers = Callable[[Size], Followers]
_ONLY_PASS = Progress(passes_left=0)
_MOST_GROWTH = 4  # an image that its program enlarges by more is cheaper to decode again than to keep


class OtherSizeError(Exception):
    """A partner has another size than its image."""

    def __init__(self, size: Size) -> None:
        self.size = size


class Frame:
    """One sample's parameters, which are drawn when the size of its image is first known, for all of its fields."""

    size: Size
    parameters: list[Parameters]  # for each pipeline
    followers: list[dict[str, Follower]]  # likewise, as its head leaves them

    def __init__(
        self, program: Program, seed: int, progress: Progress = _ONLY_PASS, read_followers: ReadFollowers | None = None
    ) -> None:
        self.seed, self.progress, self.read_followers = seed, progress, read_followers
        self._pipelines, self._is_drawn = program.pipelines, False

    def parameters_for(self, size: Size) -> list[Parameters]:
        if not self._is_drawn:
            followers = self.read_followers(size) if self.read_followers else {}
            self.parameters, self.followers = [], []
            for pipeline in self._pipelines:
                parameters, moved = pipeline.head.follow(size, self.seed, followers)
                self.parameters.append(parameters)
                self.followers.append(moved)
            self.size, self._is_drawn = size, True
        elif size != self.size:
            raise OtherSizeError(size)
        return self.parameters


class ImageReader:
    """`lasting` and `shared_as` are for the `cache`, as `KeptPictures` has them.

    The image's reader has its `partners` and `followers`, and checks that their frame is beyond doubt.
    """

    def __init__(
        self,
        column: ImageColumn,
        kind: Kind,
        program: Program,
        format: ImageFormat,
        mask: MaskFormat,
        partners: Sequence[ImageColumn] = (),
        followers: Mapping[str, FollowerReader] | None = None,
        cache: PixelCache | None = None,
        lasting: bool = False,
        shared_as: str | None = None,
        seek_indexes: SeekIndexes | None = None,
    ) -> None:
        heads = [each.head for each in program.pipelines]
        self.column, self.kind, self.passes = column, kind, [head.passes[kind] for head in heads]
        # Torchvision pads with a colour, so a mask that it will get needs three bytes to an id.
        is_wide = mask.wide or not all(head.is_last_move for head in heads)
        self._mask = replace(mask, wide=is_wide) if kind is Kind.MASK else None
        self._format, self._partners, self._followers = format, partners, followers or {}
        self._has_doubts = format.exif_orientation is None and bool(partners or followers)
        cache, self._seek_indexes = None if isinstance(column, Arrays) else cache, seek_indexes

        steps = [head.steps_for(kind) for head in heads]
        fixed = _shared_fixed_steps(steps) if cache else ()
        self._before_cache = split_into_passes(fixed, Output()) if fixed else ()
        self.after_cache = [
            split_into_passes(own, passes[-1].output, first=len(fixed))
            for own, passes in zip(steps, self.passes, strict=True)
        ]
        # The cache keeps the result of those steps, or else a decode at the scale that the first moves allow.
        moves = [[step for step in passes[0].steps if step.move is not Move.STAY] for passes in self.passes]
        on_grid = Kind.SCALED in program.kinds.values()
        fixed_steps = repr((fixed, self._mask or format, self._has_doubts, on_grid)).encode()
        recipe = fixed_steps if fixed else fixed_steps + repr(moves).encode()
        self._kept = KeptPictures(cache, column, recipe, fixed_steps, lasting, shared_as) if cache else None

    def frame(self, program: Program, row: int, seed: int, progress: Progress) -> Frame:
        """For the image's reader to start a sample with."""
        return Frame(program, seed, progress, partial(self.read_followers, row) if self._followers else None)

    @property
    def needs_each_sample(self) -> bool:
        """Whether there is work in Python for each, even once its image is in the cache."""
        return bool(self._followers)

    def read_followers(self, row: int, size: Size) -> Followers:
        return {name: reader.read(row, size) for name, reader in self._followers.items()}

    def formats(self, sizes: Sequence[Size]) -> list[Format]:
        """Of each pipeline's result, given its size."""
        return [((channels, *size), dtype) for (channels, dtype), size in zip(self._outputs, sizes, strict=True)]

    @cached_property
    def _outputs(self) -> list[tuple[int, torch.dtype]]:
        outputs = []
        for passes in self.passes:
            channels = self.column.pixels.shape[3] if isinstance(self.column, Arrays) else 3
            for each in passes:
                channels = each.depth(channels)
            outputs.append((channels, passes[-1].output.dtype))
        return outputs

    def locate(self, rows: Indices) -> Located | None:
        if self.needs_each_sample:
            return None
        if isinstance(self.column, Arrays):
            pixels = self.column.pixels
            return Located(pixels.reshape(-1), stacked_layouts(pixels, rows), np.ones(len(rows), bool))
        return self._kept.locate(rows) if self._kept else None

    def open(self, row: int, frame: Frame, data: bytes | None = None) -> Opened:
        """`data` is the encoded image, if it was read ahead."""
        if isinstance(self.column, Arrays):
            picture = Picture.of(self.column.pixels[row])
            frame.parameters_for(picture.original)
            return picture, self.passes
        kept, keeps, key, by_content = self._kept, False, b"", None
        if kept and ((keeps := kept.may_pay(frame.progress)) or kept.may_have(row)):
            offset, key = kept.find(row)
            if not offset and kept.cache.is_on_disk:
                data = self.column.read(row) if data is None else data
                reduction = 1 if self._mask else self._reduction(image_size(data, self._format))
                offset, by_content = kept.find_by_content(row, key, data, reduction)
            if offset and (found := kept.cache.store.picture(offset)):
                if by_content and data and self._has_doubts:  # its partners may be others now
                    self._check_frames(row, *stored_size_and_orientation(data))
                frame.parameters_for(found.original)
                return found, self.after_cache
            keeps &= not offset
        data = self.column.read(row) if data is None else data
        keeps, marks = self._pixels_or_marks(row, data, keeps, frame.progress)
        picture = self._decode(data, keeps, frame, marks)
        if self._has_doubts:
            self._check_frames(row, *stored_size_and_orientation(data))
        parameters, passes = frame.parameters_for(picture.original)[0], self._before_cache
        if not (kept and keeps):
            return picture, self.passes
        size = passes[-1].size_after(picture.size, parameters) if passes else picture.size
        if math.prod(size) > _MOST_GROWTH * math.prod(picture.size):
            return picture, self.passes
        for each in passes:
            picture = each(picture, parameters)
        kept.put(row, picture, key, by_content)
        return picture, self.after_cache

    def is_cached(self, row: int) -> bool:
        offset = self._kept and self._kept.may_have(row) and self._kept.find(row)[0]
        return bool(offset and self._kept and self._kept.cache.store.picture(offset))

    def are_all_cached(self, rows: Indices) -> bool:
        return bool(self._kept and self._kept.has_all(rows))

    def _pixels_or_marks(self, row: int, data: bytes, keeps: bool, progress: Progress) -> tuple[bool, Marks]:
        """Whether to keep this file's pixels after all, and if not, its seek index."""
        is_only_pass = progress.is_first_pass and progress.passes_left < 1
        if not (self._kept and self._seek_indexes) or is_only_pass or self._before_cache:
            return keeps, NO_MARKS
        if keeps or not self._seek_indexes.has(row):
            if (size := seekable_size(data)) is None:
                return keeps, NO_MARKS
            if keeps and self._kept.pays_for_jpeg(3 * math.prod(size) // self._reduction(size) ** 2, progress):
                return True, NO_MARKS
        self._kept.cache.leave_room_for_seek_indexes()
        return False, self._seek_indexes.marks(row, data)

    def open_at(self, row: int, size: Size) -> Opened:
        """The picture brought to the size of its partner."""
        data = self.column.read(row)
        picture = self._mask.decode(data) if self._mask else decode(data, format=self._format)
        step = Step(Move.RESIZE, size, filters=(Filter.NEAREST if self._mask else Filter.BILINEAR,))
        return Pass((step,))(picture, Drawer([step]).one(picture.size, 0)), self.passes

    def _check_frames(self, row: int, size: Size, orientation: int) -> None:
        if orientation == 1:
            return
        is_alike = keeps_shape(size, orientation)
        unturned = (
            each.name(row)
            for each in self._partners
            if is_alike and stored_size_and_orientation(each.read(row))[1] == 1
        )
        for name in chain(unturned, filter(None, (each.doubtful(row, is_alike) for each in self._followers.values()))):
            raise OptionError(
                f"{self.column.name(row)} is turned by its EXIF, and {name} is not. Set "
                "exif_orientation=True if that was drawn on the upright image, or False if on the stored pixels."
            )

    def _decode(self, data: bytes, for_cache: bool, frame: Frame, marks: Marks) -> Picture:
        """Only as much as the pipelines need now, or as the cache needs for all epochs."""
        if self._mask:
            return self._mask.decode(data)
        firsts = self._before_cache[:1] if for_cache else self._first_passes
        return decode(data, self._reduction, partial(_needed, firsts, frame) if firsts else None, self._format, marks)

    def needed(self, frame: Frame, size: Size) -> Box:
        """The part of a picture at full scale that the pipelines read."""
        return _needed(self._first_passes, frame, size, 1)

    def _reduction(self, size: Size) -> int:
        least = MOST_REDUCTION
        for each in self._first_passes:
            if least > 1:
                least = min(least, each.reduction(size))
        return least

    @cached_property
    def _first_passes(self) -> Passes:
        return tuple(passes[0] for passes in self.passes)


def _shared_fixed_steps(pipelines: Sequence[tuple[Step, ...]]) -> tuple[Step, ...]:
    """The steps whose result the cache keeps, if they are the same in all the pipelines."""
    first, *others = (tuple(replace(step, number=0) for step in each[: cacheable_steps(each)]) for each in pipelines)
    return first if all(each == first for each in others) else ()


def _needed(firsts: Passes, frame: Frame, size: Size, reduction: int) -> Box:
    """The box round all that the passes read."""
    parameters = frame.parameters_for(size)
    if len(firsts) == 1:
        return firsts[0].needed(size, reduction, parameters[0])
    boxes = [each.needed(size, reduction, own) for each, own in zip(firsts, parameters, strict=True)]
    tops, lefts, bottoms, rights = zip(*boxes, strict=True)
    return min(tops), min(lefts), max(bottoms), max(rights)
