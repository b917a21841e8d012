"""Ways to make a batch from a list of samples, for `collate_fn=` or a stock DataLoader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Number
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torchvision.transforms import v2

from datamodules.errors import OptionError
from datamodules.options import Options
from datamodules.table.fields import IMAGE, LABEL, MASK
from datamodules.workers.workspace import Workspace

Key = str | int | None  # a field's name, its place in a tuple, or None for a bare sample


@dataclass(frozen=True, kw_only=True)
class Collate:
    """The default: stacks tensors and numbers; keeps strings, PIL images, metadata and ragged values as lists."""

    random: ClassVar[bool] = False
    only_stacks: ClassVar[bool] = True  # so tensors that come stacked already need no more work
    workspace: Workspace = field(default=Workspace(), repr=False)

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            keys = dict.fromkeys(key for sample in samples for key in sample)
            return self.fields({key: [sample.get(key) for sample in samples] for key in keys})
        if _equally_long(samples) and not (isinstance(first, list) and _is_numeric(first)):
            mask_at = next((at for at in range(1, len(first)) if _is_mask_of(first[0], first[at])), None)
            places = (MASK if at == mask_at else at for at in range(len(first)))
            members = self._combined(dict(zip(places, zip(*samples, strict=True), strict=True))).values()
            return first._make(members) if hasattr(first, "_make") and len(members) == len(first) else tuple(members)
        members = self._combined({None: samples}).values()
        return tuple(members) if len(members) > 1 else next(iter(members))

    def fields(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        """A dict batch. Strings go first, because Lightning takes the batch size from the first tensor after them."""
        batch = self._combined(fields)
        return {key: value for key, value in batch.items() if _is_text(value)} | batch

    def for_split(self, training: bool, num_classes: int | None, ignore_index: int) -> "Collate":
        return self

    def within(self, workspace: Workspace) -> Self:
        return replace(self, workspace=workspace)

    def tensors(self, key: Key, tensors: list[torch.Tensor]) -> dict[Key, Any]:
        """The batch's entries for one field of tensors."""
        return {key: self.stack(tensors)}

    def stack(self, tensors: list[torch.Tensor]) -> Any:
        first = tensors[0]
        if any(each.shape != first.shape for each in tensors):
            return tensors
        if not first.ndim or not all(_is_plain(each, first.dtype) for each in tensors):
            return torch.stack(tensors)
        # NumPy copies on this thread alone; torch would wake the threads that the training step uses.
        out = self.workspace.images(len(tensors), first.shape, first.dtype)
        np.stack([each.numpy() for each in tensors], out=out.numpy())
        return out

    def _combined(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        batch: dict[Any, Any] = {}
        extras: dict[Any, Any] = {}
        for key, values in fields.items():
            entries = self._values(key, values)
            batch[key] = entries.pop(key)
            extras |= entries
        return batch | extras

    def _values(self, key: Key, values: Any) -> dict[Key, Any]:
        if isinstance(values, np.ndarray | torch.Tensor) and (self.only_stacks or values.ndim == 1):
            return {key: torch.as_tensor(values)}
        values = list(values)
        first = values[0]
        if isinstance(first, Number | np.bool_) and all(isinstance(each, Number | np.bool_) for each in values):
            numbers = np.array(values)
            return {
                key: torch.from_numpy(numbers) if numbers.dtype.kind in "bifc" or numbers.dtype == np.uint8 else values
            }
        if isinstance(first, tuple | list) and self.only_stacks and not _equally_long(values):
            return {key: values}
        if all(_is_numeric(each) for each in values):
            return self.tensors(key, [_as_tensor(each) for each in values])
        if all(isinstance(each, Mapping) and each.keys() == first.keys() for each in values) and _has_tensors(first):
            return {key: self(values)}
        if _equally_long(values) and _has_tensors(first) and (isinstance(first, tuple) or _is_numeric(first[0])):
            return {key: list(self(values))}  # several views of one image, say
        return {key: values}


@dataclass(frozen=True, kw_only=True)
class Concatenate(Collate):
    """Joins tensors along their first axis, for samples that hold several rows each."""

    only_stacks: ClassVar[bool] = False

    def tensors(self, key: Key, tensors: list[torch.Tensor]) -> dict[Key, Any]:
        joinable = tensors[0].ndim and all(each.shape[1:] == tensors[0].shape[1:] for each in tensors)
        return {key: torch.cat(tensors) if joinable else self.stack(tensors)}


@dataclass(frozen=True, kw_only=True)
class Pad(Collate):
    """Pads tensors at the end of each axis, and adds `<field>_mask`, which is True where there is data.

    The mask is B×H×W for images and B×L for sequences. Name it in `as_tuple` to have it in a tuple.
    """

    only_stacks: ClassVar[bool] = False
    value: float = 0
    ignore_index: int | None = None  # for masks; None is the module's, or else 255

    def for_split(self, training: bool, num_classes: int | None, ignore_index: int) -> Collate:
        return replace(self, ignore_index=ignore_index) if self.ignore_index is None else self

    def tensors(self, key: Key, tensors: list[torch.Tensor]) -> dict[Key, Any]:
        if not tensors[0].ndim or any(each.ndim != tensors[0].ndim for each in tensors):
            return super().tensors(key, tensors)
        shape = np.max([each.shape for each in tensors], axis=0).tolist()
        dtype = reduce(
            torch.promote_types, {each.dtype for each in tensors}, torch.int64 if key == MASK else torch.bool
        )
        padded = self.workspace.images(len(tensors), shape, dtype)
        ignore_index = Options.ignore_index if self.ignore_index is None else self.ignore_index
        padded.fill_(ignore_index if key == MASK else self.value)
        axes = slice(1, 3) if len(shape) == 3 else slice(0, 1)
        mask = torch.zeros(len(tensors), *shape[axes], dtype=torch.bool)
        for slot, tensor in enumerate(tensors):
            region = tuple(slice(side) for side in tensor.shape)
            padded[slot][region], mask[slot][region[axes]] = tensor, True
        return {key: padded} if key == MASK else {key: padded, f"{key}_mask": mask}


@dataclass(frozen=True, kw_only=True)
class CenterCrop(Collate):
    """Crops images and masks to `size`, or else to the least height and width in the batch."""

    only_stacks: ClassVar[bool] = False
    size: int | Sequence[int] | None = None

    def tensors(self, key: Key, tensors: list[torch.Tensor]) -> dict[Key, Any]:
        if tensors[0].ndim < (2 if key == MASK else 3):
            return super().tensors(key, tensors)
        least = np.min([each.shape[-2:] for each in tensors], axis=0)
        size = np.broadcast_to(least if self.size is None else self.size, 2)
        if (size > least).any():
            raise ValueError(f"an image is smaller than the crop of {size[0]}×{size[1]}")
        return {key: self.stack([v2.functional.center_crop(each, size.tolist()) for each in tensors])}


@dataclass(frozen=True, kw_only=True)
class Mix(Collate):
    """Torchvision's MixUp or CutMix, one of them for each training batch. Labels become class probabilities."""

    random: ClassVar[bool] = True
    mixup_alpha: float = 0.2
    cutmix_alpha: float = 1.0
    num_classes: int | None = None

    def __post_init__(self) -> None:
        if self.mixup_alpha <= 0 and self.cutmix_alpha <= 0:
            raise OptionError("Mix needs mixup_alpha or cutmix_alpha above 0.")

    def for_split(self, training: bool, num_classes: int | None, ignore_index: int) -> Collate:
        return replace(self, num_classes=self.num_classes or num_classes) if training else Collate()

    def _combined(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        batch = Collate(workspace=self.workspace)._combined(fields)
        image, label = (IMAGE, LABEL) if IMAGE in batch and LABEL in batch else (0, 1)
        if label not in batch:
            raise OptionError(f"Mix needs the fields image and label, but the batch has {list(batch)}.")
        if not isinstance(batch[image], torch.Tensor):
            raise OptionError("Mix needs images of one size, as tensors. End the transform in a fixed size.")
        alphas = (v2.MixUp, self.mixup_alpha), (v2.CutMix, self.cutmix_alpha)
        mixers = [mixer(alpha=float(alpha), num_classes=self.num_classes) for mixer, alpha in alphas if alpha > 0]
        batch[image], batch[label] = v2.RandomChoice(mixers)(batch[image], batch[label])
        return batch


def _is_text(value: object) -> bool:
    return isinstance(value, list) and isinstance(value[0], str)


def _has_tensors(value: object) -> bool:
    """A dict without any is metadata, which is of more use as it is."""
    if isinstance(value, Mapping | tuple | list):
        return any(map(_has_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | np.ndarray)


def _is_mask_of(image: Any, value: Any) -> bool:
    """Whether a tuple's member is a class id for each of the image's pixels."""
    if not isinstance(image, torch.Tensor) or not isinstance(value, torch.Tensor):
        return False
    return image.ndim == 3 and value.shape == image.shape[1:] and not value.is_floating_point()


def _equally_long(values: Sequence[Any]) -> bool:
    return all(isinstance(each, tuple | list) and len(each) == len(values[0]) > 0 for each in values)


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, Number) for each in value)
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else torch.as_tensor(value)


def _is_plain(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
    return plain and tensor.dtype == dtype != torch.bfloat16
