"""Loads the images of a batch: straight into its tensors where the recipe allows, else sample by sample."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from datamodules.kernel import resample
from datamodules.kernel.picture import Size, check_alignable
from datamodules.loading.reader import ImageReader, Located, Opened
from datamodules.system.hashing import Hashes
from datamodules.system.seeding import reseed
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, MASK
from datamodules.transforms.pipeline import Pipeline
from datamodules.transforms.recipe import finish, size_after
from datamodules.workers.workspace import Job, Workspace

Fetched = Mapping[tuple[str, int], bytes]  # encoded images that were read ahead, by field and row
Formats = dict[str, tuple[tuple[int, ...], torch.dtype]]  # of one sample's images, by field
Problems = dict[int, tuple[str, Exception]]  # by slot in the batch: where the bad file is, and what went wrong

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
        return {field: tensor[:, 0] if field == MASK else tensor for field, tensor in self.tensors.items()}


def formats_at(size: Size, readers: Mapping[str, ImageReader]) -> Formats:
    return {field: ((each.channels, *size), each.recipe.head.output.dtype) for field, each in readers.items()}


class ImageBatch:
    """`values` has a tensor for each field, or else a list. The slots named in `problems` hold nothing useful.

    Given the `canvas` of a larger batch, it fills its places there instead.
    """

    def __init__(
        self,
        readers: Mapping[str, ImageReader],
        pipeline: Pipeline,
        rows: Rows,
        seeds: Hashes,
        fetched: Fetched,
        workspace: Workspace,
        canvas: Canvas | None = None,
    ) -> None:
        self._readers, self._pipeline, self._rows, self._seeds = readers, pipeline, rows, seeds
        self._fetched = fetched
        self.values: dict[str, Any] = {}
        self.problems: Problems = {}

        located, ready = self._locate() if pipeline.fills_batches else ({}, np.zeros(len(rows), bool))
        size = self._common_size(located, ready) if pipeline.fills_batches else None
        if size is None:
            self.values = {field: [None] * len(rows) for field in readers}
            workspace.spread([partial(self._load_one, slot, self._keep) for slot in range(len(rows))])
            return
        if canvas is None:
            canvas = Canvas.blank(formats_at(size, readers), len(rows), workspace)
            self.values = canvas.values
        self._arrays, self._places = {field: each.numpy() for field, each in canvas.tensors.items()}, canvas.places
        jobs: list[Job] = [partial(self._load_one, slot, self._render) for slot in np.flatnonzero(~ready).tolist()]
        slots = np.flatnonzero(ready)
        per_job = max(1, _BYTES_PER_JOB // sum(array[0].nbytes for array in self._arrays.values()))
        jobs += [partial(self._render_many, located, slots[at : at + per_job]) for at in range(0, len(slots), per_job)]
        workspace.spread(jobs)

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
        reader = self._readers[IMAGE]
        if reader.recipe.fixed_size or not ready.all():
            return reader.recipe.fixed_size
        sizes = located[IMAGE].layouts[:, resample.HEIGHT : resample.WIDTH + 1]
        return size_after(reader.after_cache, tuple(sizes[0].tolist())) if (sizes == sizes[0]).all() else None

    def _render_many(self, located: dict[str, Located], slots: Rows) -> None:
        try:
            for field, (memory, layouts, _) in located.items():
                (only,) = self._readers[field].after_cache
                only.render(memory, layouts[slots], self._seeds[slots], self._places[slots], self._arrays[field])
        except ValueError:
            for slot in slots.tolist():  # to find out which
                self._load_one(slot, self._render)

    def _load_one(self, slot: int, use: Callable[[int, int, dict[str, Opened]], None]) -> None:
        row, seed = int(self._rows[slot]), int(self._seeds[slot])
        field = IMAGE
        try:
            opened = {}
            for field, reader in self._readers.items():
                opened[field] = reader.open(row, seed, self._fetched.get((field, row)))
                size, wanted = opened[field][0].original, opened[IMAGE][0].original
                if size != wanted:
                    check_alignable(size, wanted, self._readers[IMAGE].column.name(row))
                    opened[field] = reader.open_at(row, wanted)
            field = IMAGE
            use(slot, seed, opened)
        except Exception as error:
            self.problems[slot] = self._readers[field].column.name(row), error

    def _render(self, slot: int, seed: int, opened: dict[str, Opened]) -> None:
        for field, (picture, passes) in opened.items():
            for each in passes[:-1]:
                picture = each(picture, seed)
            passes[-1].render_one(picture, seed, self._arrays[field], self._places[slot])

    def _keep(self, slot: int, seed: int, opened: dict[str, Opened]) -> None:
        images = {field: finish(picture, passes, seed) for field, (picture, passes) in opened.items()}
        if self._pipeline.user_code:
            reseed(seed)
        for field, image in self._pipeline.go_on(images, seed).items():
            self.values[field][slot] = image
