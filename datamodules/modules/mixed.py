"""Several modules as one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from datamodules.errors import OptionError, summarize
from datamodules.labels import renumber, sorted_names
from datamodules.modules.base import DataModule
from datamodules.modules.reading import Reading
from datamodules.options import OPTIONS
from datamodules.sources.coordinates import with_kinds
from datamodules.splits.catalogue import Catalogue
from datamodules.splits.shared import without_leaks
from datamodules.table import Table, concatenate
from datamodules.table.fields import PART
from datamodules.table.objects import BACKGROUND
from datamodules.table.split import Role, Split

_PASSED_ON = tuple(
    "image_size train_transform eval_transform mask_values ignore_index prompt_dropout tokenizer label_type on_error "
    "loader target_format targets keypoint_names captions text_transform default_text extra_fields processor "
    "fuse pixel_range exif_orientation val_split test_split split_seed stratify group_by folds fold subset".split()
)
_THE_MIXTURES = ("on_error", "target_format", "targets", "extra_fields")  # whatever its modules say
_FOR_THE_MIXTURE = (
    "sampler",
    "sample_weights",
    "weights",
    "paired",
    "buckets",
    "processor_options",
    "max_length",
    "group_by_length",
    "pack",
)
_DRAWS = ("sampler", "sample_weights", "group_by_length", "pack")
_SAMPLE_STEPS = ("target_transform", "sample_transform", "train_sample_transform", "eval_sample_transform")
_COLLATION = ("collate_fn", "train_collate_fn", "eval_collate_fn")


@dataclass(eq=False, repr=False)
class MixedDataModule(DataModule):
    """Several modules as one. Classes merge by name.

    Each module keeps its own transforms and splits; those given here go to the modules that set none.

    Args:
        modules: This package's DataModules.
        weights: The share of a training epoch that each gets. None concatenates them.
        paired: Whether a training batch has `batch_size` samples of each module, one module after another, as
            DreamBooth's prior preservation needs. The smaller ones repeat until the largest has been seen.

    Examples:
        >>> data = MixedDataModule([photos, drawings], weights=[3, 1], image_size=64)
    """

    modules: Sequence[DataModule]
    weights: Sequence[float] | None = None
    _: KW_ONLY
    paired: bool = False

    read_with: ClassVar[Sequence[str]] = _PASSED_ON

    def check_options(self) -> None:
        super().check_options()
        if not self.modules or not all(isinstance(module, DataModule) for module in self.modules):
            raise OptionError("modules must be a list of this package's DataModules.")
        if self.split_file:
            raise OptionError("MixedDataModule takes a split_file only on each of its modules.")
        for lost in filter(None, map(self._lost_in_the_mixture, self.modules)):
            raise OptionError(
                f"A mixture draws and batches the samples itself, so {lost} on one of its modules is lost."
            )
        if self.paired and (self.weights is not None or not all(map(self.is_default, _DRAWS))):
            raise OptionError(f"paired excludes weights, {', '.join(_DRAWS)}: each decides what a batch has.")
        if self.weights is not None:
            if len(self.weights) != len(self.modules) or min(self.weights) < 0 or not any(self.weights):
                raise OptionError("weights needs a number for each module, none negative and not all zero.")
            if self.sampler is not None or self.sample_weights is not None or not self.shuffle:
                raise OptionError("weights excludes sampler, sample_weights and shuffle=False.")
        # A module from a config file has every option written out, so it may hide the mixture's by accident.
        for name in _PASSED_ON:
            may_hide = name not in _THE_MIXTURES and OPTIONS[name].default is not None and not self.is_default(name)
            if may_hide and all(module.is_given(name) and module.is_default(name) for module in self.modules):
                raise OptionError(f"{name} has no effect on the mixture, as each module sets its own. Set it on those.")

    def prepare_data(self) -> None:
        if not self.is_set_up:
            for module in self._with_passed_options():
                module.prepare_data()

    def part_modules(self) -> dict[str, Reading]:
        modules = enumerate(self._with_passed_options())
        return {
            f"{number}/{prefix}": part for number, module in modules for prefix, part in module.part_modules().items()
        }

    def _with_passed_options(self) -> list[DataModule]:
        return [
            module.with_options(
                **{
                    name: getattr(self, name)
                    for name in _PASSED_ON
                    if name in _THE_MIXTURES or not module.is_given(name)
                }
            )
            for module in self.modules
        ]

    @property
    def reads_boxes(self) -> bool:
        return any(module.reads_boxes for module in self.modules)

    def text_is_prompt(self) -> bool:
        return any(getattr(module, "prompts", None) for module in self.modules) or super().text_is_prompt()

    def default_weights(self, table: Table) -> Any:
        if self.weights is None:
            return None
        numbers = table.take(PART)
        return np.array(self.weights, float)[numbers] / np.bincount(numbers)[numbers]

    def make_catalogue(self) -> Catalogue:
        modules = self._with_passed_options()
        catalogues = [self._catalogue_of(number, module) for number, module in enumerate(modules)]
        if len({table.has_objects for each in catalogues for table in each.tables.values()}) > 1:
            raise OptionError("Either all of a mixture's modules have boxes, or none.")
        classes = self._merged_classes(catalogues)
        agreed = without_leaks(
            [(each.tables, module.group_by) for each, module in zip(catalogues, modules, strict=True)], self.group_by
        )
        tables: dict[tuple[str, int], Table] = {}
        for number, (catalogue, own) in enumerate(zip(catalogues, agreed, strict=True)):
            for split in catalogue.with_role(Role.PREDICT):
                if split.borrowed_from and Role.of(split.borrowed_from) is Role.TEST:
                    own[split.name] = own[split.borrowed_from]
            tables |= {(name, number): renumber(table, classes) if classes else table for name, table in own.items()}
        by_split: dict[str, dict[int, Table]] = {}
        for (name, number), table in with_kinds(tables, self.kinds or {}).items():
            by_split.setdefault(name, {})[number] = table
        lenders = {
            name: split.borrowed_from
            for each in catalogues
            for name, split in each.splits.items()
            if split.borrowed_from
        }
        return Catalogue(
            {
                name: Split(name, Role.of(name), concatenate(parts), None, lenders.get(name))
                for name, parts in by_split.items()
            }
        )

    def _catalogue_of(self, number: int, module: DataModule) -> Catalogue:
        module.skipped.quiet = True  # the mixture reports them, under its own ids
        catalogue = module.make_catalogue()
        for id, message in module.skipped.items():
            self.skipped.reject(f"{number}/{id}", message)
        if any(split.stream for split in catalogue.splits.values()):
            raise OptionError("MixedDataModule cannot mix a stream, whose length is unknown.")
        return catalogue

    def _merged_classes(self, catalogues: Sequence[Catalogue]) -> Sequence[str] | None:
        lists = [classes for each in catalogues if (classes := each.classes) is not None]
        unnamed = (table.items for each in catalogues if each.classes is None for table in each.tables.values())
        if lists and any(items is not None and items.whole for items in unnamed):
            raise OptionError("Classes merge by name, but a dataset has none. List them in its module's classes=.")
        merged = lists[0] if lists and all(each == lists[0] for each in lists) else sorted_names(chain(*lists))
        background = [BACKGROUND] if BACKGROUND in merged else []
        merged = [name for name in merged if name != BACKGROUND]
        if self.given_classes and (unlisted := set(merged) - set(self.given_classes)):
            raise OptionError(
                f"classes= lacks {summarize(sorted(unlisted))}. To leave classes out, set it on the modules."
            )
        return [*background, *(name for name in self.given_classes or merged if name != BACKGROUND)] or None

    def _lost_in_the_mixture(self, module: DataModule) -> str | None:
        if module.on_error == "skip" != self.on_error:
            return "on_error"
        for name in ("target_format", "targets", "extra_fields", "processor"):
            if not module.is_default(name) and getattr(module, name) != getattr(self, name):
                return name
        if isinstance(module, MixedDataModule) and (steps := [name for name in _SAMPLE_STEPS if module.is_given(name)]):
            return steps[0]
        collates = any(getattr(self, name) is not None for name in _COLLATION)
        names = _FOR_THE_MIXTURE if collates else (*_FOR_THE_MIXTURE, *_COLLATION)
        return next(
            (name for name in names if getattr(module, name, None) is not None and getattr(module, name) is not False),
            None,
        )
