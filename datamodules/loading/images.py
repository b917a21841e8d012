"""Loads the images of a batch: straight into its tensors where the program allows, else sample by sample."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from datamodules.kernel.passes import render_all
from datamodules.kernel.picture import Size, check_alignable
from datamodules.loading.kept import Located, Progress
from datamodules.loading.reader import Format, Frame, ImageReader, Opened, OtherSizeError
from datamodules.system.hashing import Hashes
from datamodules.system.seeding import reseed
from datamodules.table.columns import Rows, first_rows
from datamodules.table.fields import IMAGE
from datamodules.table.samples import ViewColumn
from datamodules.transforms.program import Program
from datamodules.workers.workspace import Work, Workspace

Fetched = Mapping[tuple[str, int], bytes]  # encoded images that were read ahead, by field and row

Problems = dict[int, tuple[str, Exception]]  # by slot: where the bad file is, and what went wrong

BYTES_PER_JOB = 4 << 20  # of output: enough to dwarf the cost of handing a job to a thread
_ORIGINAL = slice(-2, None)


class Formats(NamedTuple):
    """Of one sample's images, by field and pipeline."""

    fields: Mapping[str, list[Format]]
    has_views: bool

    @classmethod
    def of(cls, sizes: Sequence[Size], readers: Mapping[str, ImageReader], program: Program) -> "Formats":
        return cls({field: each.formats(sizes) for field, each in readers.items()}, program.has_views)


class Canvas(NamedTuple):
    """A batch's tensors, by field and pipeline, and the `places` in them that are to be filled."""

    tensors: Mapping[str, list[torch.Tensor]]
    has_views: bool
    places: Rows

    @classmethod
    def blank(cls, formats: Formats, count: int, workspace: Workspace) -> "Canvas":
        tensors = {field: [workspace.images(count, *each) for each in views] for field, views in formats.fields.items()}
        return cls(tensors, formats.has_views, first_rows(count))

    @property
    def values(self) -> dict[str, torch.Tensor | ViewColumn]:
        return {field: self._value(views) for field, views in self.tensors.items()}

    def _value(self, views: list[torch.Tensor]) -> torch.Tensor | ViewColumn:
        views = [each[:, 0] if each.dtype == torch.int64 else each for each in views]  # class ids have no channels
        return ViewColumn(views) if self.has_views else views[0]


class ImageBatch:
    """Once its jobs are done, `values` has a tensor or a list for each field, but for the slots in `problems`."""

    def __init__(
        self,
        readers: Mapping[str, ImageReader],
        program: Program,
        rows: Rows,
        seeds: Hashes,
        progress: Progress,
        fetched: Fetched,
    ) -> None:
        self._readers, self._program, self._rows, self._seeds, self.fetched = readers, program, rows, seeds, fetched
        self._arrays: dict[str, list[npt.NDArray[Any]]] = {}
        self._places, self._progress = first_rows(0), progress
        self._followers = [name for name, kind in program.kinds.items() if kind.follows]
        self.values: dict[str, Any] = {}
        self.problems: Problems = {}
        self.originals = np.ones((len(rows), 2), np.int64)  # each image's height and width

    def jobs(self, workspace: Workspace, canvas: Canvas | None = None) -> list[Work]:
        """Work for any threads. Given a larger batch's `canvas`, it fills its places there, and has no `values`."""
        if not (count := len(self._rows)):
            return []
        located, ready = self._locate() if self._program.fills_batches else ({}, np.zeros(count, bool))
        sizes = self._common_sizes(located, ready) if self._program.fills_batches else None
        if sizes is None:
            self.values = {field: [None] * count for field in (*self._readers, *self._followers)}
            return [partial(self._load_one, slot) for slot in range(count)]
        if canvas is None:
            canvas = Canvas.blank(Formats.of(sizes, self._readers, self._program), count, workspace)
            self.values = {**canvas.values, **{field: [None] * count for field in self._followers}}
        self._arrays = {field: [each.numpy() for each in views] for field, views in canvas.tensors.items()}
        self._places = canvas.places
        jobs: list[Work] = [partial(self._load_one, slot) for slot in np.flatnonzero(~ready).tolist()]
        slots = np.flatnonzero(ready)
        size = len(slots) * sum(each[0].nbytes for views in self._arrays.values() for each in views)
        shares = min(len(slots), math.ceil(size / BYTES_PER_JOB))
        return jobs + [partial(self._render_many, located, slots[first::shares]) for first in range(shares)]

    def _locate(self) -> tuple[dict[str, Located], npt.NDArray[np.bool_]]:
        """What is in memory already, and the slots whose images all are, at one size."""
        located: dict[str, Located] = {}
        ready = np.ones(len(self._rows), bool)
        for field, reader in self._readers.items():
            if (found := reader.locate(self._rows)) is None:
                return {}, np.zeros_like(ready)
            located[field] = found
            ready &= found.found
            if field != IMAGE:
                ready &= (found.layouts[:, _ORIGINAL] == located[IMAGE].layouts[:, _ORIGINAL]).all(axis=1)
        return located, ready

    def _common_sizes(self, located: dict[str, Located], ready: npt.NDArray[np.bool_]) -> list[Size] | None:
        """Each pipeline's, if all of these samples come out alike."""
        if self._program.fixed_sizes or not ready.all():
            return self._program.fixed_sizes
        originals, common = np.ascontiguousarray(located[IMAGE].layouts[:, _ORIGINAL]), []
        for head in (each.head for each in self._program.pipelines):
            sizes = head.draw(originals, self._seeds).sizes_after(-1) if head.steps else originals
            if (sizes != sizes[0]).any():
                return None
            common.append((int(sizes[0, 0]), int(sizes[0, 1])))
        return common

    def _render_many(self, located: dict[str, Located], slots: Rows) -> None:
        originals, seeds, places = located[IMAGE].layouts[slots, _ORIGINAL], self._seeds[slots], self._places[slots]
        self.originals[slots] = originals
        try:
            for view, pipeline in enumerate(self._program.pipelines):
                parameters = pipeline.head.draw(originals, seeds)
                for field, each in located.items():
                    passes, out = self._readers[field].after_cache[view], self._arrays[field][view]
                    render_all(passes, each.memory, each.layouts_of(slots), parameters, places, out)
        except ValueError:
            for slot in slots.tolist():  # to find out which
                self._load_one(slot)

    def _load_one(self, slot: int) -> None:
        row, seed = int(self._rows[slot]), int(self._seeds[slot])
        frame, opened, field = self._readers[IMAGE].frame(self._program, row, seed, self._progress), {}, IMAGE
        try:
            for field, reader in self._readers.items():
                try:
                    opened[field] = reader.open(row, frame, self.fetched.get((field, row)))
                except OtherSizeError as other:
                    check_alignable(other.size, frame.size, self._readers[IMAGE].column.name(row))
                    opened[field] = reader.open_at(row, frame.size)
            field, self.originals[slot] = IMAGE, frame.size
            if self._arrays:
                self._render(slot, frame, opened)
            else:
                self._keep(slot, seed, frame, opened)
        except Exception as error:
            self.problems[slot] = self._readers[field].column.name(row), error

    def _render(self, slot: int, frame: Frame, opened: dict[str, Opened]) -> None:
        for field, (source, views) in opened.items():
            for passes, parameters, out in zip(views, frame.parameters, self._arrays[field], strict=True):
                picture = source
                for each in passes[:-1]:
                    picture = each(picture, parameters)
                passes[-1].render_one(picture, parameters, out, self._places[slot])
        for field in self._followers:
            self.values[field][slot] = self._program.result([each[field].finished() for each in frame.followers])

    def _keep(self, slot: int, seed: int, frame: Frame, opened: dict[str, Opened]) -> None:
        if self._program.user_code:
            reseed(seed)
        results = []
        for view, pipeline in enumerate(self._program.pipelines):
            images = {
                field: pipeline.head.apply(self._readers[field].kind, picture, frame.parameters[view], passes[view])
                for field, (picture, passes) in opened.items()
            }
            results.append(pipeline.apply_rest(images | frame.followers[view], seed))
        for field in self.values:
            self.values[field][slot] = self._program.result([each[field] for each in results])
