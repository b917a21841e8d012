"""The half of a module that knows its data: the hooks that a subclass fills in, and the samples that they give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from datamodules.collate import Collate
from datamodules.errors import OptionError
from datamodules.language.encoders import Encoder, encoder_for
from datamodules.loading.captions import with_default_text
from datamodules.loading.items import gives_pil_images
from datamodules.loading.targets import Detections, detection_tuple
from datamodules.modules.configured import Configured
from datamodules.modules.own_loader import with_loader
from datamodules.options import OPTIONS
from datamodules.sources.naming import named_like
from datamodules.sources.selection import Selection
from datamodules.splits.catalogue import Catalogue
from datamodules.table import Stream, Table
from datamodules.table.fields import ANSWER, IMAGE_FIELDS, QUESTION, Kind
from datamodules.table.skipped import Skipped
from datamodules.table.split import Role, Split
from datamodules.training.context import TrainerContext
from datamodules.transforms.default_recipes import DefaultRecipe
from datamodules.transforms.detection import DetectionRecipe


class _Classes:
    """As an option it is what the user gives. Once the module is made, reading it gives the classes in use."""

    def __get__(self, module: "Reading | None", owner: type) -> Sequence[str] | None:
        return None if module is None else module.classes_in_use()

    def __set__(self, module: "Reading", names: Any) -> None:
        is_list = names is not None and not isinstance(names, str | int)  # anything else is for the checks to refuse
        vars(module)["classes"] = list(map(str, names)) if is_list else names


CLASSES: Any = _Classes()


@dataclass(kw_only=True, eq=False, repr=False)
class Reading(Configured):
    classes: Sequence[str] | None = CLASSES

    read_with: ClassVar[Sequence[str]] = ()  # options that `read` looks at, besides those about labels and splits
    shows_ids: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._catalogue: Catalogue | None = None
        self._trained_classes: list[str] | None = None
        self._encoder: Encoder | None = None
        self._is_setting_up = self._is_reading = False
        self._context = TrainerContext()
        super().__post_init__()
        self.skipped.allowed = self.on_error == "skip"

    def read(self) -> Mapping[str, Table | Stream]:
        """The data's own splits, as "train", "val", "test" and "predict", or as "val/<name>" and "test/<name>"."""
        raise NotImplementedError(f"{type(self).__name__} has no data. Use a subclass that implements read().")

    def default_recipe(self, table: Table) -> DefaultRecipe | None:
        """The transforms to use where the user gives none."""
        if self.processor is not None:  # which has its own
            return None
        if table.items is not None and not gives_pil_images(table.items):
            return None
        if (objects := table.objects) is not None:
            is_symmetric = objects.mirrored is not None or self.keypoint_names or "keypoints" not in self.targets
            return DetectionRecipe.of(self.target_format, flip=bool(is_symmetric))
        return DefaultRecipe.for_kinds({*table.kinds.values(), *(field.kind for field in table.fields.values())})

    def default_tuple(self, split: Split) -> tuple[str, ...] | str | None:
        """The fields of a batch under `as_tuple="auto"`: a tuple's, a bare value's, or None for a dict."""
        return detection_tuple(self.target_format, split) if split.table.has_objects else None

    def default_collate(self) -> Callable[[list[Any]], Any]:
        """What makes a batch where the user gives no function."""
        has_objects = any(table.has_objects for table in self.tables.values())
        return Detections(target_format=self.target_format) if has_objects else Collate()

    def default_weights(self, table: Table) -> Any:
        """A weight for each training sample, where the user gives no sampler or weights."""
        return None

    def make_catalogue(self) -> Catalogue:
        """Read the data, encode its labels and split it."""
        found = {split: with_loader(data, self) for split, data in self.read().items()}
        if self.default_text is not None:
            fill = partial(with_default_text, default=self.default_text)
            found = {
                split: fill(data) if isinstance(data, Table) else data.mapped(fill) for split, data in found.items()
            }
        return Catalogue.of(found, self, self.given_classes, self.skipped)

    def part_modules(self) -> Mapping[str, "Reading"]:
        """For each part of a table that `concatenate` made, by its prefix, the module whose transforms it gets."""
        return {"": self}

    def given_splits(self) -> dict[str, Any]:
        """What the module was given as `train`, `val`, `test` and `predict`, by the names that `read` returns."""
        return named_splits({role.value: getattr(self, role) for role in Role}, self.is_named_sets)

    def is_named_sets(self, given: Any) -> bool:
        """Whether what was given for a split is several sets by name."""
        return isinstance(given, Mapping)

    def selection_of(self, columns: Mapping[str, Any]) -> Selection:
        """What the options tell a reader, with the user's source for each field."""
        arrays = [name for name, kind in (self.kinds or {}).items() if kind == Kind.ARRAY.value]
        only_predicts = hasattr(self, "train") and self.train is None and getattr(self, "val", None) is None
        return Selection(
            columns,
            stored=self.stored_fields,
            arrays=arrays,
            needs_text=self.default_text is None,
            learns_captions=self.encoder is not None and self.encoder.writes_answers and not only_predicts,
        )

    def text_is_prompt(self) -> bool:
        """For a processor. It is not where there are questions, or where it is all there is to learn or score."""
        columns = {name for table in self.tables.values() for leaf in table.leaves.values() for name in leaf.columns}
        only_predicts = not any(self.catalogue.with_role(role) for role in (Role.TRAIN, Role.VAL))
        return not named_like(QUESTION, columns) and (bool(named_like(ANSWER, columns)) or only_predicts)

    @property
    def encoder(self) -> Encoder | None:
        """Of the processor, if there is one."""
        if self._encoder is None and self.processor is not None:
            self._encoder = encoder_for(self.processor, self.processor_options or {}, self.max_length)
        return self._encoder

    @property
    def given_classes(self) -> Sequence[str] | None:
        """The user's `classes`, which `read` may look at."""
        names: Sequence[str] | None = vars(self)["classes"]
        return names

    @property
    def stored_fields(self) -> tuple[str, ...]:
        """Those whose values are files, or their bytes: the images, and what `kinds` says is like one."""
        return (*IMAGE_FIELDS, *(name for name, kind in (self.kinds or {}).items() if Kind(kind).is_stored))

    @property
    def reads_boxes(self) -> bool:
        """Whether the arguments say so. The classes may then start with the background."""
        return False

    @property
    def is_set_up(self) -> bool:
        """Whether the data has been read, so that `prepare_data` has nothing to do."""
        return self._catalogue is not None

    @property
    def has_several_ranks(self) -> bool:
        """Whether a Trainer is running it on several."""
        return self._context.trainer is not None and self._context.trainer.world_size > 1

    @property
    def skipped(self) -> Skipped:
        """This rank's bad samples under `on_error="skip"`: the reason for each id."""
        return self._context.skipped

    @property
    def catalogue(self) -> Catalogue:
        """Every split. The first use reads the data, and never waits for other ranks."""
        # A subclass's setup may use the data before it calls ours, or never call ours.
        if self._catalogue is None and not self._is_setting_up:
            self._is_setting_up = True
            try:
                self.prepare_data()
                self.setup(None)
            finally:
                self._is_setting_up = False
        if self._catalogue is None:
            Reading.setup(self)
        assert self._catalogue
        return self._catalogue

    @property
    def tables(self) -> Mapping[str, Table]:
        """The samples of each split. A stream's table has its columns, but no rows."""
        return self.catalogue.tables

    @property
    def num_classes(self) -> int | None:
        """None if the labels are not classes."""
        classes = self.catalogue.classes
        return None if classes is None else len(classes)

    def classes_in_use(self) -> Sequence[str] | None:
        """What `classes` gives. Within `prepare_data` and `read`, that is still what the user gave."""
        if not self._is_configured:
            return self.given_classes
        is_known = self.given_classes is not None and self._trained_classes is None and not self.reads_boxes
        if self._catalogue is None and (is_known or self._is_reading or self._is_setting_up):
            return self.given_classes
        return self.catalogue.classes

    def setup(self, stage: str | None = None) -> None:
        """Read and split the data. Every stage gets all the splits, so later calls have nothing to do."""
        if self._catalogue is None:
            self.check_options()
            self._is_reading = True
            try:
                self._catalogue = self.make_catalogue().with_classes(self._trained_classes)
            finally:
                self._is_reading = False

    def _use_classes(self, classes: Sequence[str] | None) -> None:
        self._trained_classes = None if classes is None else list(classes)
        if self._catalogue:
            self._catalogue = self._catalogue.with_classes(classes)

    def _option_changed(self, name: str) -> None:
        self.skipped.allowed = self.on_error == "skip"
        if name in ("processor", "processor_options", "max_length"):
            self._encoder = None
        for_loader = self.loader is not None and name in ("mask_values", "ignore_index", "exif_orientation")
        if name not in OPTIONS or OPTIONS[name].metadata["rereads"] or name in self.read_with or for_loader:
            self._catalogue = None
        if self._catalogue is None or name == "seed":
            self._context.forget_agreement()

    def __str__(self) -> str:
        tables = self._catalogue.tables if self._catalogue else {}
        sizes = ", ".join(f"{split} {len(table) or 'a stream'}" for split, table in tables.items())
        return f"{type(self).__name__}({sizes or 'not set up yet'})"


def named_splits(given: Mapping[str, Any], is_named_sets: Callable[[Any], bool]) -> dict[str, Any]:
    """With "val/clean" and "val/shifted" in place of a "val" that is {"clean": …, "shifted": …}."""
    splits = {}
    for role, data in given.items():
        if data is None:
            continue
        if not is_named_sets(data):
            splits[role] = data
        elif role in (Role.VAL, Role.TEST) and data:
            splits |= {f"{role}/{name}": each for name, each in data.items() if each is not None}
        else:
            raise OptionError(f"{role} cannot be {data!r:.60}. Only val and test may be a dict of named sets.")
    return splits
