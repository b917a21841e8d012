"""The options of every module."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from datamodules.errors import OptionError, suggest
from datamodules.system.files import PathLike

Auto = Literal["auto"]
LabelType = Literal["class", "multilabel", "regression"]

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_LEAST = {"batch_size": 1, "eval_batch_size": 1, "num_workers": 0, "prefetch_factor": 1, "folds": 2, "fold": 0}
_LEAST |= {"rank": 0, "world_size": 1}
_CHOICES = {
    "on_error": ("raise", "skip"),
    "on_data_change": ("raise", "restart_epoch"),
    "label_type": ("class", "multilabel", "regression"),
}
_FLAGS = ("shuffle", "drop_last", "channels_last", "stratify", "normalize_on_device", "pin_memory")
_EXCLUSIVE = [("sampler", "sample_weights"), ("folds", "val_split"), ("folds", "split_file")]


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    batch_size: int = 32
    """Samples in a batch, on each rank."""
    eval_batch_size: int | None = None
    """For validation, test and prediction; None follows `batch_size`."""
    shuffle: bool = True
    """Whether training takes a new order in each epoch."""
    drop_last: bool = False
    """Whether training leaves out a last step that is not full."""
    seed: int | None = None
    """Decides order and augmentation. None follows `seed_everything`, else 0. Rank 0's counts."""

    num_workers: int | Auto = "auto"
    """Threads, or processes if your own code runs. "auto" is this rank's share of the cores; 0 runs in the caller."""
    prefetch_factor: int = 2
    """How far to work ahead: about this many batches for threads, and this many for each worker process."""
    pin_memory: bool | Auto = "auto"
    """Whether batches are made in pinned memory; "auto" does so when training on CUDA."""
    timeout: float = 0
    """Seconds to wait for a batch before giving up; 0 waits for ever."""
    rank: int | None = None
    """With `world_size`, overrides what the Trainer or `torch.distributed` says."""
    world_size: int | None = None

    image_size: int | Sequence[int] | None = None
    """The side, or height and width, of the usual recipe."""
    train_transform: Any = None
    """Torchvision transforms, an Albumentations pipeline or any callable. None is the usual recipe."""
    eval_transform: Any = None
    target_transform: Callable[[Any], Any] | None = None
    """Takes the label, as in torchvision."""
    sample_transform: Callable[[Any], Any] | None = None
    """Takes and returns the whole sample, after the other transforms, in every split."""
    channels_last: bool = False
    normalize_on_device: bool = False
    """Ship bytes to the accelerator, and convert and normalise them there."""
    mask_values: Mapping[Any, int] | Sequence[Any] | None = None
    """The class id of each value or colour in the masks, or the values in the order of their ids."""
    ignore_index: int = 255
    """What masks are padded with."""
    prompt_dropout: float = 0.0
    """The probability that a training sample's text is replaced with the empty string."""
    tokenizer: Any = None
    """A `transformers` tokenizer, or its name. Adds `input_ids` and `attention_mask`."""

    classes: Sequence[str] | None = None
    """The class names in the order of their indices. After `setup`, those that are in use."""
    label_type: LabelType | None = None
    """How to read the labels; None tells by their values."""

    val_split: float | None = None
    """A fraction or count of train. None keeps the data's own split, or takes 10% of class-labelled data."""
    test_split: float | None = None
    split_seed: int = 0
    stratify: bool = True
    group_by: str | Callable[[str], object] | None = None
    """What must stay in one split: a column, a regular expression that is searched in the id, or a function of it."""
    folds: int | None = None
    fold: int | None = None
    """Which of the `folds` is for validation, from 0."""
    split_file: PathLike | None = None
    """A CSV file that is written on first use, and pins the split from then on."""

    sampler: Any = None
    """Either "balanced", or a function that takes the training set and returns a torch sampler or batch sampler."""
    sample_weights: Any = None
    """A weight for each training sample or each class, a mapping from class name to weight, or a column's name."""
    subset: float | Sequence[int] | None = None
    """Train on this fraction or count of the training set, or on these indices of it."""
    buckets: bool | Sequence[Sequence[int]] | None = None
    """Heights and widths to batch by aspect ratio, or True for a set with the area of `image_size`."""

    collate_fn: Callable[[list[Any]], Any] | None = None
    as_tuple: Sequence[str] | Auto | None = "auto"
    """The fields to give as a tuple; None gives a dict. "auto" is the module's custom, and a dict for prediction."""
    rename: Mapping[str, str] | None = None
    """Other keys for the batch's fields."""

    on_error: Literal["raise", "skip"] = "raise"
    on_data_change: Literal["raise", "restart_epoch"] = "raise"
    """What a resumed fit does if the data is not what the checkpoint saw."""
    cache: bool | int | str = "auto"
    """False, "auto", or a size such as "20GB"."""
    cache_dir: PathLike | None = None
    """Keeps the cache in this folder, across runs."""

    def check_options(self) -> None:
        for name, least in _LEAST.items():
            if not self._is_unset(name) and not _is_whole(getattr(self, name), least):
                raise OptionError(f"{name} must be a whole number from {least} up, not {getattr(self, name)!r}.")
        for name, choices in _CHOICES.items():
            if not self._is_unset(name) and (value := getattr(self, name)) not in choices:
                raise OptionError(f"{name} cannot be {value!r}. {suggest(str(value), choices)}")
        for name in _FLAGS:
            if not self._is_unset(name) and getattr(self, name) not in (True, False):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("val_split", "test_split", "subset"):
            value = getattr(self, name)
            if isinstance(value, Real | str) and not (_is_whole(value, 0) or _is_share(value, name == "subset")):
                raise OptionError(f"{name} must be a fraction below 1 or a whole count, not {value!r}.")
        for name in ("target_transform", "sample_transform", "collate_fn"):
            if not self._is_unset(name) and not callable(getattr(self, name)):
                raise OptionError(f"{name} must be callable, not {getattr(self, name)!r}. In YAML, give a _target_.")
        if isinstance(self.classes, str | bool | int):
            raise OptionError(f"classes must be a list of names, such as [{self.classes!r}].")
        self._check_combinations()
        if not _is_share(self.prompt_dropout, True) and self.prompt_dropout not in (0, 1):
            raise OptionError(f"prompt_dropout must be a probability, not {self.prompt_dropout!r}.")
        if not isinstance(self.timeout, Real) or self.timeout < 0:
            raise OptionError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        height_and_width(self.image_size)
        cache_limit(self.cache)

    def _check_combinations(self) -> None:
        for first, second in _EXCLUSIVE:
            if not self._is_unset(first) and not self._is_unset(second):
                raise OptionError(f"{first} and {second} exclude each other; give one of them.")
        for part, whole in (("fold", "folds"), ("rank", "world_size")):
            index, count = getattr(self, part), getattr(self, whole)
            if (index is None) != (count is None) or (count and index >= count):
                raise OptionError(f"{part} and {whole} go together, with {part} from 0 to {whole} - 1.")
        if isinstance(self.sampler, str) and self.sampler != "balanced":
            raise OptionError(f'sampler cannot be {self.sampler!r}: give "balanced", or a function that makes one.')
        if not self.shuffle and (self.sampler == "balanced" or self.sample_weights is not None):
            raise OptionError("shuffle=False and weighted sampling exclude each other: a weighted draw is random.")
        if self.buckets and self.sampler not in (None, "balanced"):
            raise OptionError("buckets and a sampler of your own exclude each other: both decide the batches.")
        if self.cache is False and self.cache_dir is not None:
            raise OptionError("cache=False and cache_dir exclude each other; give one of them.")

    def _is_unset(self, name: str) -> bool:
        default, value = getattr(Options, name), getattr(self, name)
        return value is default or (isinstance(value, str) and value == default)


def height_and_width(size: Any) -> tuple[int, int] | None:
    sides = size if isinstance(size, Sequence) else [size]
    if size is not None and not (len(sides) in (1, 2) and all(_is_whole(side, 1) for side in sides)):
        raise OptionError(f"An image size is a side, or a height and a width, not {size!r}.")
    return None if size is None else (int(sides[0]), int(sides[-1]))


def cache_limit(cache: bool | int | str) -> int | None:
    """Bytes, or None for automatic."""
    if cache is True or cache == "auto":
        return None
    if match := re.fullmatch(r"(\d+\.?\d*) ?([kmgt]?)(i?)b?", str(cache or 0).lower()):
        return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])
    raise OptionError(f'cache must be "auto", False or a size such as "20GB", not {cache!r}.')


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_share(value: object, may_be_all: bool) -> bool:
    return isinstance(value, float) and (0 <= value < 1 or (may_be_all and value == 1))
