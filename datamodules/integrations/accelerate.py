"""A module's loaders in a loop that is written with Accelerate, as the training scripts of `diffusers` are."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather_object, recursively_apply, send_to_device
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import OptionError
from datamodules.modules.base import DataModule
from datamodules.training.loaders import SplitLoader, TrainLoader


def accelerate_loader(data: DataModule, accelerator: Accelerator, split: str = "train") -> "AccelerateLoader":
    """A loader to use as a torch DataLoader, and to give to `accelerator.prepare`.

    `save_state` and `load_state` keep training's place in the data. `gather_for_metrics` takes batches of unequal
    sizes from here on, since no sample is ever repeated to fill one.

    Args:
        data: Any of this package's DataModules.
        accelerator: The script's own.
        split: As for `DataModule.dataloader`.

    Examples:
        >>> train_dataloader = accelerate_loader(data, accelerator)
        >>> model, optimizer, train_dataloader = accelerator.prepare(model, optimizer, train_dataloader)
    """
    loader = AccelerateLoader(data, accelerator, split)
    if split == "train":
        accelerator.register_for_checkpointing(loader)
    return loader


class AccelerateLoader(DataLoader[Any], DataLoaderStateMixin):
    """Each pass gives this rank's batches. As with any DataLoader, its length is that of all ranks until `prepare`."""

    _is_accelerate_prepared = True  # so `prepare` only takes note of it, and does not share it out once more

    def __init__(self, data: DataModule, accelerator: Accelerator, split: str) -> None:
        if accelerator.split_batches:
            raise OptionError("Leave split_batches off, and give the module each rank's batch_size.")
        mesh = getattr(accelerator, "parallelism_config", None)
        if mesh and mesh.total_size != mesh.data_parallel_size and data.world_size is None:
            raise OptionError("Under tensor or context parallelism, give the module its data's rank and world_size.")
        self.loader: SplitLoader = data.train_dataloader() if split == "train" else data.dataloader(split)
        self.gradient_state, self._accelerator, self._data = GradientState(), accelerator, data
        self._drop_last = True  # for the mixin: no sample is a filler
        accelerator.gather_for_metrics = partial(_gather_unpadded, accelerator)
        # `skip_first_batches` makes a DataLoader of these, which then asks for each step by its number.
        # Without a generator of its own, it would draw from the one that `load_state` has just restored.
        super().__init__(
            _Steps(self), batch_sampler=_StepNumbers(self.loader), collate_fn=_only, generator=torch.Generator()
        )

    def __len__(self) -> int:
        is_prepared = any(each is self for each in self._accelerator._dataloaders)
        return len(self.loader) * (1 if is_prepared else self.loader.world_size)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.begin()
        try:
            for batch, is_last in self.loader.marking_the_last():
                self.end_of_dataloader = is_last  # so that accumulated gradients are applied
                yield self.placed(batch)
        finally:
            self.end()

    def placed(self, batch: Any) -> Any:
        if not self._accelerator.device_placement:
            return batch
        return send_to_device(batch, self._accelerator.device, non_blocking=True)

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.loader, TrainLoader):
            self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._data.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._data.load_state_dict(state)


class _StepNumbers:
    def __init__(self, loader: SplitLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        return ([step] for step in range(len(self)))


class _Steps(Dataset[Any]):
    """A pass that begins at the first step that is asked for. Its length is that of the samples, as scripts expect."""

    def __init__(self, owner: AccelerateLoader) -> None:
        self._owner, self._next = owner, -1
        self._batches: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._owner.loader.dataset)

    def __getitem__(self, step: int) -> Any:
        if step != self._next:
            if not isinstance(self._owner.loader, TrainLoader):
                raise OptionError("Only the training loader can skip batches.")
            self._owner.loader.skip_to(step)
            self._batches = iter(self._owner)
        self._next = step + 1 if step + 1 < len(self._owner.loader) else -1
        return next(self._batches)


def _only(batches: list[Any]) -> Any:
    return batches[0]


def _gather_unpadded(accelerator: Accelerator, values: Any, use_gather_object: bool = False) -> Any:
    if not isinstance(accelerator.gradient_state.active_dataloader, AccelerateLoader):
        return Accelerator.gather_for_metrics(accelerator, values, use_gather_object)

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = accelerator.gather(accelerator.pad_across_processes(tensor))
        return torch.cat([own[:count] for own, count in zip(padded.chunk(len(counts)), counts, strict=True)])

    try:
        recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    return gather_object(values) if use_gather_object else recursively_apply(gather, values)
