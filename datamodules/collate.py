"""Ways to make a batch from a list of samples, for `collate_fn=` or a stock DataLoader."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Number
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torchvision.transforms import v2

from datamodules.errors import OptionError
from datamodules.kernel.mixing import mix_with_previous
from datamodules.options import Options
from datamodules.table.fields import CONDITIONING, IMAGE, LABEL, MASK
from datamodules.table.samples import Columns, SampleImages, SampleViews, ViewColumn, equally_long
from datamodules.workers.workspace import Workspace

Key = Any  # a field's name

_CHANNEL_COUNTS = (1, 3, 4)


class BytesList:
    """A batch's values that hold bytes, to index and iterate as a list.

    It is no `Sequence`, because Lightning would look for tensors in each of its bytes, at every step.

    Args:
        values: One for each sample.

    Examples:
        >>> list(BytesList([b"ab", b"c"]))
        [b'ab', b'c']
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int | slice) -> Any:
        return BytesList(self.values[index]) if isinstance(index, slice) else self.values[index]

    def __eq__(self, other: object) -> bool:
        return self.values == (other.values if isinstance(other, BytesList) else other)

    def __repr__(self) -> str:
        return f"BytesList({len(self)} values)"


# These are not frozen, which Lightning Fabric refuses in what it saves.
@dataclass
class Collate:
    """The default: stacks tensors and numbers; keeps strings, PIL images, metadata and ragged values as lists.

    Examples:
        >>> Collate()([{"x": 1, "text": "a"}, {"x": 2, "text": "b"}])
        {'text': ['a', 'b'], 'x': tensor([1, 2])}
    """

    moves: ClassVar[bool] = False  # whether coordinates on an image would be wrong afterwards
    only_stacks: ClassVar[bool] = True  # so tensors that come stacked already need no more work
    workspace: ClassVar[Workspace] = Workspace()
    seed: ClassVar[int | None] = None  # of the batch, for a component that draws; None takes one from torch's generator

    def __call__(self, samples: Sequence[Any]) -> Any:
        columns = Columns.of_samples(samples)
        return columns.structure.build(self.collated_fields(columns))

    def collated_fields(self, columns: Columns) -> dict[Key, Any]:
        if columns.structure.container is dict:
            return self.fields(columns.fields)
        image, *others = (values[0] for values in columns.fields.values())
        mask_at = next((at for at, value in enumerate(others, start=1) if _is_mask_of(image, value)), None)
        members = enumerate(columns.fields.items())
        return self.combined({MASK if at == mask_at else name: values for at, (name, values) in members})

    def fields(self, fields: Mapping[Key, Any]) -> dict[Key, Any]:
        """A dict batch. Strings go first, because Lightning takes the batch size from the first tensor after them."""
        batch = self.combined(fields)
        return {key: value for key, value in batch.items() if _is_text(value)} | batch

    def for_split(self, training: bool, num_classes: int | None, ignore_index: int) -> "Collate":
        return self

    def within(self, workspace: Workspace, seed: int | None = None) -> Self:
        """A copy for one of a loader's batches, which makes its tensors in the loader's memory."""
        twin = copy.copy(self)
        vars(twin).update(workspace=workspace, seed=seed)
        return twin

    def pictures(self, key: Key, images: list[Image.Image]) -> list[Image.Image]:
        """The batch's entry for one field of PIL images."""
        return images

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

    def combined(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        batch: dict[Any, Any] = {}
        extras: dict[Any, Any] = {}
        for key, values in fields.items():
            entries = self._values(key, values)
            batch[key] = entries.pop(key)
            extras |= entries
        return batch | extras

    def _values(self, key: Key, values: Any) -> dict[Key, Any]:
        if isinstance(values, np.ndarray | torch.Tensor) and (self.only_stacks or values.ndim == 1):
            return {key: torch.from_numpy(values) if isinstance(values, np.ndarray) else values}
        if isinstance(values, ViewColumn) and self.only_stacks:
            return {key: values.views}
        values = list(values)
        first = values[0]
        if any(isinstance(each, SampleImages) for each in values):
            return {key: [list(each or ()) for each in values]}
        if all(isinstance(each, SampleViews) for each in values) and equally_long(values):
            views = [self._values(key, view) for view in zip(*values, strict=True)]
            return {name: [view.get(name) for view in views] for name in views[0]}
        if isinstance(first, Number | np.bool_) and all(isinstance(each, Number | np.bool_) for each in values):
            numbers = np.array(values)
            return {
                key: torch.from_numpy(numbers) if numbers.dtype.kind in "bifc" or numbers.dtype == np.uint8 else values
            }
        if isinstance(first, tuple | list) and self.only_stacks and not equally_long(values):
            return {key: values}
        if all(_is_numeric(each) for each in values):
            return self.tensors(key, [_as_tensor(each) for each in values])
        if all(isinstance(each, Mapping) and each.keys() == first.keys() for each in values) and _has_tensors(first):
            return {key: self(values)}
        if equally_long(values) and _has_tensors(first) and (isinstance(first, tuple) or _is_numeric(first[0])):
            return {key: list(self(values))}  # several views of one image, say
        if all(isinstance(each, Image.Image) for each in values):
            return {key: self.pictures(key, values)}
        has_bytes = _has_bytes(next((each for each in values if each is not None), None))
        return {key: BytesList(values) if has_bytes else values}


@dataclass
class Concatenate(Collate):
    """Joins tensors along their first axis, for samples that hold several rows each.

    Examples:
        >>> Concatenate()([torch.ones(2, 5), torch.ones(3, 5)]).shape
        torch.Size([5, 5])
    """

    only_stacks: ClassVar[bool] = False

    def tensors(self, key: Key, tensors: list[torch.Tensor]) -> dict[Key, Any]:
        joinable = tensors[0].ndim and all(each.shape[1:] == tensors[0].shape[1:] for each in tensors)
        return {key: torch.cat(tensors) if joinable else self.stack(tensors)}


@dataclass
class Pad(Collate):
    """Pads tensors at the end of each axis, and adds `<field>_mask`, which is True where there is data.

    The mask is B×H×W for images and B×L for sequences. Name it in `as_tuple` to have it in a tuple.

    Args:
        value: What to pad with.
        ignore_index: What to pad masks with. None is the module's, or else 255.

    Examples:
        >>> Pad()([{"x": [1, 2]}, {"x": [3]}])["x"].tolist()
        [[1, 2], [3, 0]]
    """

    only_stacks: ClassVar[bool] = False
    value: float = 0
    ignore_index: int | None = None

    def pictures(self, key: Key, images: list[Image.Image]) -> list[Image.Image]:
        if len({image.size for image in images}) > 1:
            raise OptionError(f"Pad needs tensors, but {key!r} has PIL images. End the transform in a tensor.")
        return images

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


@dataclass
class CenterCrop(Collate):
    """Crops the images and masks of a batch to one size.

    Args:
        size: A side, or a height and a width. None is the least height and width in the batch.

    Examples:
        >>> CenterCrop()([torch.ones(3, 8, 6), torch.ones(3, 4, 9)]).shape
        torch.Size([2, 3, 4, 6])
    """

    moves: ClassVar[bool] = True
    only_stacks: ClassVar[bool] = False
    size: int | Sequence[int] | None = None

    def pictures(self, key: Key, images: list[Image.Image]) -> list[Image.Image]:
        return self._cropped(images)

    def tensors(self, key: Key, tensors: list[torch.Tensor]) -> dict[Key, Any]:
        if tensors[0].ndim < (2 if key in (IMAGE, MASK) else 3):
            return super().tensors(key, tensors)
        if all(map(_has_channels_last, tensors)):
            cropped = [each.permute(1, 2, 0) for each in self._cropped([each.permute(2, 0, 1) for each in tensors])]
        else:
            cropped = self._cropped(tensors)
        return {key: self.stack(cropped)}

    def _cropped(self, images: list[Any]) -> list[Any]:
        least = np.min([v2.functional.get_size(each) for each in images], axis=0)
        size = np.broadcast_to(least if self.size is None else self.size, 2)
        if (size > least).any():
            raise ValueError(f"an image is smaller than the crop of {size[0]}×{size[1]}")
        return [v2.functional.center_crop(each, size.tolist()) for each in images]


@dataclass
class Mix(Collate):
    """MixUp or CutMix, one of them for each training batch, in place. Labels become class probabilities.

    Each image is mixed with the one before it, as in torchvision. The arguments mean what they do in timm's `Mixup`.

    Args:
        mixup_alpha: Of the Beta distribution that MixUp's share is drawn from; 0 leaves MixUp out.
        cutmix_alpha: The same for CutMix.
        num_classes: None is the module's.
        prob: The probability that a batch is mixed at all.
        switch_prob: The probability of CutMix, where both are on.
        label_smoothing: The share of each label that is spread over all the classes, mixed or not.

    Examples:
        >>> Mix(num_classes=3)([(torch.ones(3, 8, 8), 0), (torch.zeros(3, 8, 8), 2)])[1].shape
        torch.Size([2, 3])
    """

    moves: ClassVar[bool] = True
    mixup_alpha: float = 0.2
    cutmix_alpha: float = 1.0
    num_classes: int | None = None
    prob: float = 1.0
    switch_prob: float = 0.5
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if self.mixup_alpha <= 0 and self.cutmix_alpha <= 0:
            raise OptionError("Mix needs mixup_alpha or cutmix_alpha above 0.")
        for name in ("prob", "switch_prob", "label_smoothing"):
            if not 0 <= getattr(self, name) <= 1:
                raise OptionError(f"Mix needs a {name} from 0 to 1, not {getattr(self, name)!r}.")

    def for_split(self, training: bool, num_classes: int | None, ignore_index: int) -> Collate:
        return replace(self, num_classes=self.num_classes or num_classes) if training else Collate()

    def combined(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        batch = Collate().within(self.workspace).combined(fields)
        if IMAGE not in batch or LABEL not in batch:
            raise OptionError(f"Mix needs the fields image and label, but the batch has {list(batch)}.")
        if MASK in batch or CONDITIONING in batch:
            raise OptionError("Mix would mix the images but not their masks or conditioning images. Leave those out.")
        if not isinstance(batch[IMAGE], torch.Tensor) or batch[IMAGE].ndim < 3:
            raise OptionError(
                "Mix needs images of one size, as tensors, and no views. End the transform in a fixed size."
            )
        generator = np.random.default_rng(int(torch.randint(1 << 62, ())) if self.seed is None else self.seed)
        targets = self._targets(batch[LABEL])
        share = self._mix(batch[IMAGE].detach(), generator) if generator.random() < self.prob else 1.0
        batch[LABEL] = torch.from_numpy(np.float32(share) * targets + np.float32(1 - share) * np.roll(targets, 1, 0))
        return batch

    def _targets(self, labels: Any) -> npt.NDArray[np.float32]:
        smoothing = np.float32(self.label_smoothing)
        if isinstance(labels, torch.Tensor) and labels.ndim == 2:
            # Each column is a choice of its own, so smoothing goes towards a half.
            return np.asarray(labels.float().numpy() * (1 - smoothing) + smoothing / 2)
        if not (
            isinstance(labels, torch.Tensor)
            and labels.ndim == 1
            and not labels.is_floating_point()
            and self.num_classes
        ):
            raise OptionError("Mix needs a row of numbers for each label, or a class index and num_classes.")
        if not 0 <= labels.min() <= labels.max() < self.num_classes:
            raise OptionError(
                f"Mix has num_classes={self.num_classes}, but labels from {labels.min()} to {labels.max()}."
            )
        targets = np.full((len(labels), self.num_classes), smoothing / self.num_classes, np.float32)
        targets[np.arange(len(labels)), labels.numpy()] += 1 - smoothing
        return targets

    def _mix(self, images: torch.Tensor, generator: np.random.Generator) -> float:
        """Gives the share of each image that is still its own."""
        cuts = self.mixup_alpha <= 0 or (self.cutmix_alpha > 0 and generator.random() < self.switch_prob)
        alpha = self.cutmix_alpha if cuts else self.mixup_alpha
        share = float(generator.beta(alpha, alpha))
        floats = images.to("cpu", torch.float32)
        if cuts:
            share = _cut_mix(floats.numpy(), share, generator)
        else:
            in_memory_order = floats if floats.is_contiguous() else floats.movedim(1, -1)
            mix_with_previous(in_memory_order.view(len(floats), -1).numpy(), share)
        if floats is not images:
            images.copy_(floats if images.is_floating_point() else floats.round_())
        return share


def _cut_mix(images: npt.NDArray[np.float32], share: float, generator: np.random.Generator) -> float:
    sides, box = images.shape[-2:], []
    for side in sides:
        centre, length = int(generator.integers(side)), int(side * math.sqrt(1 - share))
        box.append(slice(max(centre - length // 2, 0), centre + (length + 1) // 2))
    patches = images[..., box[0], box[1]]
    last = patches[-1].copy()
    for at in reversed(range(1, len(patches))):
        patches[at] = patches[at - 1]
    patches[0] = last
    return 1 - math.prod(patches.shape[-2:]) / math.prod(sides)


def _is_text(value: object) -> bool:
    return isinstance(value, BytesList) or (isinstance(value, list) and isinstance(value[0], str))


def _has_bytes(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_bytes, value.values()))
    return isinstance(value, bytes) or (isinstance(value, list) and any(map(_has_bytes, value[:1])))


def _has_tensors(value: object) -> bool:
    """A dict without any is metadata, which is of more use as it is."""
    if isinstance(value, Mapping | tuple | list):
        return any(map(_has_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | np.ndarray)


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 3 and tensor.shape[2] in _CHANNEL_COUNTS and tensor.shape[0] not in _CHANNEL_COUNTS


def _is_mask_of(image: Any, value: Any) -> bool:
    """Whether a tuple's member is a class id for each of the image's pixels."""
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim != 2 or _as_tensor(value).is_floating_point():
        return False
    if isinstance(image, Image.Image):
        return tuple(value.shape) == image.size[::-1]
    return isinstance(image, torch.Tensor | np.ndarray) and tuple(value.shape) in (image.shape[1:], image.shape[:-1])


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, Number) for each in value)
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else torch.as_tensor(value)


def _is_plain(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
    return plain and tensor.dtype == dtype != torch.bfloat16
