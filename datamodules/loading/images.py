"""Loads the images of a batch: straight into its tensors where the program allows, else sample by sample."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from datamodules.kernel.geometry import HEIGHT, WIDTH
from datamodules.kernel.picture import Size, check_alignable
from datamodules.loading.reader import Frame, ImageReader, Located, Opened, OtherSizeError
from datamodules.system.hashing import Hashes
from datamodules.system.seeding import reseed
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE
from datamodules.transforms.program import Program
from datamodules.workers.workspace import Work, Workspace

Fetched = Mapping[tuple[str, int], bytes]  # encoded images that were read ahead, by field and row
Formats = dict[str, tuple[tuple[int, ...], torch.dtype]]  # of one sample's images, by field
Problems = dict[int, tuple[str, Exception]]  # by slot: where the bad file is, and what went wrong

_BYTES_PER_JOB = 4 << 20  # of output: enough to dwarf the cost of handing a job to a thread
_ORIGINAL = slice(-2, None)


class Canvas(NamedTuple):
    """A batch's tensor for each field of images, and the `places` in them that are to be filled."""

    tensors: Mapping[str, torch.Tensor]
    places: Rows

    @classmethod
    def blank(cls, formats: Formats, count: int, workspace: Workspace) -> "Canvas":
        return cls({field: workspace.images(count, *each) for field, each in formats.items()}, np.arange(count))

    @property
    def values(self) -> dict[str, torch.Tensor]:
        """Class ids have no axis of channels."""
        return {field: each[:, 0] if each.dtype == torch.int64 else each for field, each in self.tensors.items()}


def formats_at(size: Size, readers: Mapping[str, ImageReader]) -> Formats:
    return {field: ((each.channels, *size), each.output.dtype) for field, each in readers.items()}


class ImageBatch:
    """Once its jobs are done, `values` has a tensor or a list for each field, but for the slots in `problems`."""

    def __init__(
        self, readers: Mapping[str, ImageReader], program: Program, rows: Rows, seeds: Hashes, fetched: Fetched
    ) -> None:
        self._readers, self._program, self._rows, self._seeds, self._fetched = readers, program, rows, seeds, fetched
        self._arrays: dict[str, npt.NDArray[Any]] = {}
        self._places = np.arange(0)
        self.values: dict[str, Any] = {}
        self.problems: Problems = {}

    def jobs(self, workspace: Workspace, canvas: Canvas | None = None) -> list[Work]:
        """Work for any threads. Given a larger batch's `canvas`, it fills its places there, and has no `values`."""
        count = len(self._rows)
        located, ready = self._locate() if self._program.fills_batches else ({}, np.zeros(count, bool))
        size = self._common_size(located, ready) if self._program.fills_batches else None
        if size is None:
            self.values = {field: [None] * count for field in self._readers}
            return [partial(self._load_one, slot) for slot in range(count)]
        if canvas is None:
            canvas = Canvas.blank(formats_at(size, self._readers), count, workspace)
            self.values = canvas.values
        self._arrays, self._places = {field: each.numpy() for field, each in canvas.tensors.items()}, canvas.places
        jobs: list[Work] = [partial(self._load_one, slot) for slot in np.flatnonzero(~ready).tolist()]
        slots = np.flatnonzero(ready)
        per_job = max(1, _BYTES_PER_JOB // sum(array[0].nbytes for array in self._arrays.values()))
        jobs += [partial(self._render_many, located, slots[at : at + per_job]) for at in range(0, len(slots), per_job)]
        return jobs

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

    def _common_size(self, located: dict[str, Located], ready: npt.NDArray[np.bool_]) -> Size | None:
        if self._program.fixed_size or not ready.all():
            return self._program.fixed_size
        sizes = np.ascontiguousarray(located[IMAGE].layouts[:, _ORIGINAL])
        if self._program.head.steps:
            sizes = self._program.draw(sizes, self._seeds)[:, -1, [HEIGHT, WIDTH]]
        return (int(sizes[0, 0]), int(sizes[0, 1])) if (sizes == sizes[0]).all() else None

    def _render_many(self, located: dict[str, Located], slots: Rows) -> None:
        try:
            windows = self._program.draw(located[IMAGE].layouts[slots, _ORIGINAL], self._seeds[slots])
            for field, (memory, layouts, _) in located.items():
                (only,) = self._readers[field].after_cache
                only.render(memory, layouts[slots], windows, self._places[slots], self._arrays[field])
        except ValueError:
            for slot in slots.tolist():  # to find out which
                self._load_one(slot)

    def _load_one(self, slot: int) -> None:
        row, seed = int(self._rows[slot]), int(self._seeds[slot])
        frame, opened, field = Frame(self._program, seed), {}, IMAGE
        try:
            for field, reader in self._readers.items():
                try:
                    opened[field] = reader.open(row, frame, self._fetched.get((field, row)))
                except OtherSizeError as other:
                    check_alignable(other.size, frame.size, self._readers[IMAGE].column.name(row))
                    opened[field] = reader.open_at(row, frame.size)
            field = IMAGE
            if self._arrays:
                self._render(slot, frame, opened)
            else:
                self._keep(slot, seed, frame, opened)
        except Exception as error:
            self.problems[slot] = self._readers[field].column.name(row), error

    def _render(self, slot: int, frame: Frame, opened: dict[str, Opened]) -> None:
        for field, (picture, passes) in opened.items():
            for each in passes[:-1]:
                picture = each(picture, frame.windows)
            passes[-1].render_one(picture, frame.windows, self._arrays[field], self._places[slot])

    def _keep(self, slot: int, seed: int, frame: Frame, opened: dict[str, Opened]) -> None:
        images = {
            field: self._program.apply(self._readers[field].kind, picture, frame.windows, passes)
            for field, (picture, passes) in opened.items()
        }
        if self._program.user_code:
            reseed(seed)
        for field, image in self._program.apply_rest(images, seed).items():
            self.values[field][slot] = image
