"""The options of every module. Each is declared once, with its default, its meaning and its check."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args

from datamodules.errors import OptionError, suggest, summarize
from datamodules.system.files import PathLike

Auto = Literal["auto"]
LabelType = Literal["class", "multilabel", "regression"]
KindName = Literal["value", "image", "guide", "mask", "map", "scaled", "array"]
TargetFormat = Literal["torchvision", "detr", "yolo"]
Target = Literal["boxes", "masks", "keypoints"]
ExtraField = Literal["original_size", "crop_top_left", "flipped", "index"]
Captions = Literal["all", "one"]
OnError = Literal["raise", "skip"]
OnDataChange = Literal["raise", "restart_epoch"]
Check = Callable[[Any], str | None]  # says what is wrong with a value that is not the default

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_EXCLUSIVE = [
    ("sampler", "sample_weights"),
    ("folds", "val_split"),
    ("folds", "split_file"),
    ("repeats", "sampler"),
    ("repeats", "sample_weights"),
    ("pack", "group_by_length"),
    ("pack", "buckets"),
    ("group_by_length", "buckets"),
    ("processor", "tokenizer"),
    ("pack", "text_transform"),
]
_FOR_A_PROCESSOR = ("processor_options", "max_length", "group_by_length", "pack")


def _option(default: Any, meaning: str, check: Check | None = None, *, rereads: bool = False) -> Any:
    """An option `rereads` if changing it means reading and splitting the data again."""
    return field(default=default, metadata={"meaning": meaning, "check": check, "rereads": rereads})


def _must_be(wanted: str, is_right: Callable[[Any], bool]) -> Check:
    return lambda value: None if is_right(value) else f"must be {wanted}, not {value!r}."


def _whole(least: int) -> Check:
    return _must_be(f"a whole number from {least} up", lambda value: _is_whole(value, least))


def _one_of(choices: Any) -> Check:
    names = get_args(choices)
    return lambda value: None if value in names else f"cannot be {value!r}. {suggest(str(value), names)}"


def _amount(may_be_all: bool) -> Check:
    def is_right(value: Any) -> bool:
        if may_be_all and not isinstance(value, Real | str):
            return True  # indices
        return _is_whole(value, 0) or (isinstance(value, float) and (0 <= value < 1 or (may_be_all and value == 1)))

    return _must_be("a fraction below 1 or a whole count", is_right)


def _function(value: Any) -> str | None:
    return None if callable(value) else f"must be callable, not {value!r}. In YAML, give a _target_."


def _functions(value: Any) -> str | None:
    return next(filter(None, map(_function, value if isinstance(value, list | tuple) else [value])), None)


def _size(value: Any) -> None:
    height_and_width(value)


def _range(value: Any) -> str | None:
    is_pair = isinstance(value, Sequence) and len(value) == 2 and all(isinstance(each, Real) for each in value)
    return (
        None if is_pair and value[0] < value[1] else f"must be black and then white, such as (0, 4095), not {value!r}."
    )


def _cache(value: Any) -> None:
    cache_limit(value)


def _class_names(value: Any) -> str | None:
    if isinstance(value, str | bool | int):
        return f"must be a list of names, such as [{value!r}]."
    return f"names a class twice: {summarize(value, 20)}." if len(set(map(str, value))) < len(value) else None


def _kinds(value: Any) -> str | None:
    if not isinstance(value, Mapping):
        return f'must map fields to kinds, as {{"size": "value"}} does, not {value!r}.'
    return next(filter(None, map(_one_of(KindName), value.values())), None)


def _some_of(choices: Any) -> Check:
    def check(value: Any) -> str | None:
        if isinstance(value, str) or not isinstance(value, Sequence):
            return f"must be a list, such as [{value!r}]."
        return next(filter(None, map(_one_of(choices), value)), None)

    return check


def _sampler(value: Any) -> str | None:
    is_unknown = isinstance(value, str) and value != "balanced"
    return f'cannot be {value!r}: give "balanced", or a function that makes one.' if is_unknown else None


_FLAG = _must_be("True or False", lambda value: value in (True, False))
_INTEGER = _must_be("a whole number", lambda value: isinstance(value, Integral))
_SECONDS = _must_be("a number of seconds", lambda value: isinstance(value, Real) and not value < 0)
_PROBABILITY = _must_be("a probability", lambda value: isinstance(value, Real) and 0 <= float(value) <= 1)


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    batch_size: int = _option(32, "Samples in a batch, on each rank.", _whole(1))
    eval_batch_size: int | None = _option(
        None, "For validation, test and prediction; None follows `batch_size`.", _whole(1)
    )
    shuffle: bool = _option(True, "Whether training takes a new order in each epoch.", _FLAG)
    drop_last: bool = _option(False, "Whether training leaves out a last step that is not full.", _FLAG)
    seed: int | None = _option(
        None, "Decides order and augmentation. None follows `seed_everything`, else 0. Rank 0's counts.", _INTEGER
    )

    num_workers: int | Auto = _option(
        "auto",
        'Worker processes, or threads for small data. "auto" is this rank\'s share of the cores; 0 runs in the caller.',
        _whole(0),
    )
    prefetch_factor: int = _option(
        2,
        "How far to work ahead: about this many batches for threads, and this many for each worker process.",
        _whole(1),
    )
    pin_memory: bool | Auto = _option(
        "auto", 'Whether batches are made in pinned memory; "auto" does so when training on CUDA.', _FLAG
    )
    timeout: float = _option(0, "Seconds to wait for a batch before giving up; 0 waits for ever.", _SECONDS)
    rank: int | None = _option(
        None, "With `world_size`, overrides what the Trainer or `torch.distributed` says.", _whole(0)
    )
    world_size: int | None = _option(None, "The number of ranks, with `rank`.", _whole(1))

    image_size: int | Sequence[int] | None = _option(
        None, "The side, or height and width, of the default recipe.", _size
    )
    train_transform: Any = _option(
        None, "Torchvision transforms, an Albumentations pipeline or any callable. None is the default recipe."
    )
    eval_transform: Any = _option(None, "The same for validation, test and prediction. None follows `train_transform`.")
    target_transform: Callable[[Any], Any] | None = _option(None, "Takes the label, as in torchvision.", _function)
    sample_transform: Callable[[Any], Any] | None = _option(
        None, "Takes and returns the whole sample, after the other transforms, in every split. Not random.", _function
    )
    train_sample_transform: Callable[[Any], Any] | None = _option(
        None, "The same in training only, after `sample_transform`. It may be random.", _function
    )
    eval_sample_transform: Callable[[Any], Any] | None = _option(
        None, "The same in validation, test and prediction only.", _function
    )
    kinds: Mapping[str, KindName] | None = _option(
        None, 'The kind of each field that has a name of your own, such as `{"depth": "map"}`.', _kinds, rereads=True
    )
    fuse: bool = _option(True, "False runs every transform unchanged, to compare with the fused path.", _FLAG)
    channels_last: bool = _option(False, "Batches in channels-last memory format, instead of contiguous.", _FLAG)
    normalize_on_device: bool = _option(
        False, "Ship bytes to the accelerator, and convert and normalise them there.", _FLAG
    )
    loader: Callable[[Any], Any] | None = _option(
        None,
        "Reads an image in place of our decoding. It gets a path, or a binary file where the image has none.",
        _function,
        rereads=True,
    )
    pixel_range: Sequence[float] | None = _option(
        None,
        "Black and white in grey images of more than 8 bits, such as `(0, 4095)`. None is what the file declares.",
        _range,
    )
    exif_orientation: bool | None = _option(
        None,
        "True: partners lie on the upright image. False: ignore EXIF. None: upright, and refuse a doubtful partner.",
        _FLAG,
    )
    mask_values: Mapping[Any, int] | Sequence[Any] | None = _option(
        None, "The class id of each value or colour in the masks, or the values in the order of their ids."
    )
    ignore_index: int = _option(255, "What masks are padded with.", _INTEGER)
    prompt_dropout: float = _option(
        0.0, "The probability that a training sample's text is replaced with the empty string.", _PROBABILITY
    )
    tokenizer: Any = _option(
        None, "A `transformers` tokenizer, its name, or a function of a list of texts; or a list or dict of several."
    )
    captions: Captions = _option(
        "all", 'Or `"one"`: each image comes once in an epoch, with one of its captions.', _one_of(Captions)
    )
    text_transform: Any = _option(
        None, "Edits a training caption before it is tokenised: a function of the text, or a list of them.", _functions
    )
    default_text: str | None = _option(
        None,
        "The caption of images that have none.",
        _must_be("text", lambda value: isinstance(value, str)),
        rereads=True,
    )
    extra_fields: Sequence[ExtraField] = _option(
        (),
        'Any of `"original_size"`, `"crop_top_left"`, `"flipped"` and `"index"`, to add to a batch.',
        _some_of(ExtraField),
    )

    processor: Any = _option(
        None, "A `transformers` processor, or its name. It makes each batch, with `labels`.", rereads=True
    )
    processor_options: Mapping[str, Any] | None = _option(None, "Arguments for each call of the processor.")
    max_length: int | None = _option(None, "The most tokens of a sample; text is cut from its end.", _whole(1))
    group_by_length: bool = _option(False, "Whether a training step has samples of like length.", _FLAG)
    pack: bool | int = _option(
        False,
        "Makes each training batch one row of up to so many tokens, or with True, `max_length`.",
        _must_be("True, False or a number of tokens", lambda value: value is True or _is_whole(value, 1)),
    )

    classes: Sequence[str] | None = _option(
        None,
        "The class names in the order of their indices. Reading it gives those in use.",
        _class_names,
        rereads=True,
    )
    label_type: LabelType | None = _option(
        None, '`"class"`, `"multilabel"` or `"regression"`; None tells by the values.', _one_of(LabelType), rereads=True
    )

    target_format: TargetFormat = _option(
        "torchvision",
        'The form of a batch with boxes: `"torchvision"`, `"detr"` or `"yolo"`.',
        _one_of(TargetFormat),
        rereads=True,
    )
    targets: Sequence[Target] = _option(
        (), 'What each object has besides its box and class: `"masks"`, `"keypoints"`.', _some_of(Target), rereads=True
    )
    keypoint_names: Sequence[str] | None = _option(
        None, 'A mirror swaps those that differ in "left" and "right". None is what the data says.', _class_names
    )

    val_split: int | float | None = _option(
        None,
        "A fraction or count of train. None keeps the data's own split, or takes a tenth of class-labelled data.",
        _amount(may_be_all=False),
        rereads=True,
    )
    test_split: int | float | None = _option(
        None, "A fraction or count of train for test.", _amount(may_be_all=False), rereads=True
    )
    split_seed: int = _option(0, "Decides the split; `seed` does not.", _INTEGER, rereads=True)
    stratify: bool = _option(True, "Whether each class gives the same share to a split.", _FLAG, rereads=True)
    group_by: str | Callable[[str], object] | None = _option(
        None,
        "What must stay in one split: a column, a regular expression that is searched in the id, or a function of it.",
        rereads=True,
    )
    folds: int | None = _option(None, "The number of folds, for k-fold validation.", _whole(2), rereads=True)
    fold: int | None = _option(None, "Which of the `folds` is for validation, from 0.", _whole(0), rereads=True)
    split_file: PathLike | None = _option(
        None, "A CSV file that is written on first use, and pins the split from then on.", rereads=True
    )

    sampler: Any = _option(
        None,
        'Either "balanced", or a function that takes the training set and returns a torch sampler or batch sampler.',
        _sampler,
    )
    sample_weights: Any = _option(
        None,
        "A weight for each training sample or each class, a mapping from class name to weight, or a column's name.",
    )
    repeats: int | str | Mapping[Any, int] | None = _option(
        None,
        "How often a training sample comes in an epoch: a count, a column's name, or a count by class or folder.",
        _must_be(
            "a count, a column or a mapping", lambda value: _is_whole(value, 1) or isinstance(value, str | Mapping)
        ),
    )
    subset: int | float | Sequence[int] | None = _option(
        None,
        "Train on this fraction or count of the training set, or on these indices of it.",
        _amount(may_be_all=True),
        rereads=True,
    )
    buckets: bool | Sequence[Sequence[int]] | None = _option(
        None, "Heights and widths to batch by aspect ratio, or True for a set with the area of `image_size`."
    )

    collate_fn: Callable[[list[Any]], Any] | None = _option(
        None,
        "A component of `datamodules.collate`, or a function of the list of samples that is not random.",
        _function,
    )
    train_collate_fn: Callable[[list[Any]], Any] | None = _option(
        None, "In place of `collate_fn` in training. It may be random.", _function
    )
    eval_collate_fn: Callable[[list[Any]], Any] | None = _option(
        None, "In place of `collate_fn` in validation, test and prediction.", _function
    )
    as_tuple: Sequence[str] | Auto | None = _option(
        "auto",
        'The fields to give as a tuple; None gives a dict. "auto" is the module\'s custom, and a dict for prediction.',
    )
    rename: Mapping[str, str] | None = _option(None, "Other keys for the fields of a dict batch.")

    on_error: OnError = _option(
        "raise", 'Or `"skip"`, to log a bad sample and go on without it.', _one_of(OnError), rereads=True
    )
    on_data_change: OnDataChange = _option(
        "raise", 'Or `"restart_epoch"`: what a resumed fit does if the data has changed.', _one_of(OnDataChange)
    )
    allow_trained_samples: bool = _option(
        False, "Whether a checkpoint may be validated or tested on samples that it was trained on.", _FLAG
    )
    cache: bool | int | str = _option("auto", 'False, "auto", or a size such as "20GB".', _cache)
    cache_dir: PathLike | None = _option(None, "Keeps the cache in this folder, across runs.")

    def check_options(self) -> None:
        """Raise an OptionError for a value that is wrong, or at odds with another."""
        for name, option in OPTIONS.items():
            check = option.metadata["check"]
            if check and not self.is_default(name) and (problem := check(vars(self)[name])):
                raise OptionError(f"{name} {problem}")
        for first, second in _EXCLUSIVE:
            if not self.is_default(first) and not self.is_default(second):
                raise OptionError(f"{first} and {second} exclude each other; give one of them.")
        for part, whole in (("fold", "folds"), ("rank", "world_size")):
            index, count = getattr(self, part), getattr(self, whole)
            if (index is None) != (count is None) or (count and index >= count):
                raise OptionError(f"{part} and {whole} go together, with {part} from 0 to {whole} - 1.")
        if not self.shuffle and (self.sampler == "balanced" or self.sample_weights is not None):
            raise OptionError("shuffle=False and weighted sampling exclude each other: a weighted draw is random.")
        if self.buckets and self.sampler not in (None, "balanced"):
            raise OptionError("buckets and a sampler of your own exclude each other: both decide the batches.")
        for name in (name for name in _FOR_A_PROCESSOR if self.processor is None and not self.is_default(name)):
            raise OptionError(f"{name} has no effect without a processor.")
        if self.pack is True and self.max_length is None:
            raise OptionError("pack=True needs max_length, the number of tokens in a pack.")
        if (self.pack or self.group_by_length) and self.sampler not in (None, "balanced"):
            raise OptionError("pack and group_by_length exclude a sampler of your own: both decide the batches.")
        if self.cache is False and self.cache_dir is not None:
            raise OptionError("cache=False and cache_dir exclude each other; give one of them.")
        if self.rename and self.as_tuple not in (None, "auto"):
            raise OptionError("rename and as_tuple exclude each other: a tuple has no keys.")

    def is_default(self, name: str) -> bool:
        """Whether the option of this name has its default value."""
        default, value = OPTIONS[name].default, vars(self)[name]
        return (
            value is default or (default == () and value == []) or (type(value) is type(default) and value == default)
        )


OPTIONS: dict[str, Field[Any]] = {option.name: option for option in fields(Options)}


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
