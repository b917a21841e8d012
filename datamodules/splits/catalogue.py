"""All of a module's samples: labelled under one class map, and split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from datamodules import labels
from datamodules.errors import DataError, OptionError, ResumeError
from datamodules.labels.objects import encode_objects
from datamodules.options import Options
from datamodules.sources.coordinates import with_kinds
from datamodules.splits.assignment import assign_splits
from datamodules.splits.fingerprint import Fingerprint, fingerprint
from datamodules.splits.shared import report_shared_files
from datamodules.splits.trained import sketch
from datamodules.system.seeding import random_states_kept
from datamodules.table import Stream, Table
from datamodules.table.fields import IMAGE, IMAGE_FIELDS, LABEL, TEXT
from datamodules.table.skipped import Skipped
from datamodules.table.split import Role, Split


@dataclass(frozen=True)
class Catalogue:
    """There is always a split for prediction, if only a borrowed one."""

    splits: Mapping[str, Split]

    @classmethod
    def of(
        cls, found: Mapping[str, Table | Stream], options: Options, classes: Sequence[str] | None, skipped: Skipped
    ) -> "Catalogue":
        """From the data's own splits."""
        streams = {name: each for name, each in found.items() if isinstance(each, Stream)}
        own = {name: each.template if isinstance(each, Stream) else each for name, each in found.items()}
        if not own:
            raise OptionError("There is no data: set train, val, test or predict.")
        if empty := [name for name, table in own.items() if not len(table) and name not in streams]:
            raise DataError(f"The {empty[0]} data has no samples.")
        if any(table.has_objects for table in own.values()):
            own = encode_objects(own, classes, with_background=options.target_format == "torchvision")
        elif not all(map(options.is_default, ("target_format", "targets", "keypoint_names"))):
            raise OptionError("target_format, targets and keypoint_names are for data with boxes. Set box_format=.")
        else:
            own = labels.encode(own, classes, options.label_type, skipped)
        own = with_kinds(own, options.kinds or {})
        if options.val_split != 0:
            _check_same_fields(own)
        tables = assign_splits(own, options)
        report_shared_files(own)
        splits = {name: Split(name, Role.of(name), table, streams.get(name)) for name, table in tables.items()}
        # Prediction takes a test split however it was made, but val and train only as the data has them.
        lenders = {**{name: table for name, table in tables.items() if name == Role.TEST}, **own}
        role = next(role for role in reversed(Role) if any(Role.of(name) is role for name in lenders))
        for name, table in lenders.items():
            if Role.of(name) is role and role is not Role.PREDICT:
                borrower = Role.PREDICT + name.removeprefix(role)
                splits[borrower] = Split(borrower, Role.PREDICT, table, streams.get(name), borrowed_from=name)
        catalogue = cls(splits)
        catalogue._check_target_transform(options)
        return catalogue

    @cached_property
    def tables(self) -> dict[str, Table]:
        return {name: split.table for name, split in self.splits.items()}

    def with_role(self, role: Role) -> list[Split]:
        return [split for split in self.splits.values() if split.role is role]

    @property
    def classes(self) -> list[str] | None:
        classes = self.with_role(Role.PREDICT)[0].table.classes
        return None if classes is None else list(classes)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint({name: each.table for name, each in self.splits.items() if each.role is not Role.PREDICT})

    @cached_property
    def training_sketch(self) -> str:
        return sketch(self.tables[Role.TRAIN]) if Role.TRAIN in self.tables else ""

    def with_classes(self, classes: Sequence[str] | None) -> "Catalogue":
        """Under another class map, such as the one that a checkpoint was trained with."""
        if classes is None or list(classes) == self.classes:
            return self
        try:
            splits = self.splits.items()
            return Catalogue({name: replace(each, table=labels.renumber(each.table, classes)) for name, each in splits})
        except OptionError as error:
            raise ResumeError(f"The checkpoint was trained on other classes. {error}") from None

    def _check_target_transform(self, options: Options) -> None:
        count = len(self.classes or ())
        has_indices = any(table.class_indices is not None for table in self.tables.values())
        if options.target_transform and count > 1 and has_indices:
            with random_states_kept():
                targets = map(repr, map(options.target_transform, range(count)))
                first = next(targets)
                if all(target == first for target in targets):
                    raise OptionError(
                        f"target_transform maps every class to {first}. It gets the class index, not the name."
                    )


def _check_same_fields(own: Mapping[str, Table]) -> None:
    for val in (name for name in own if Role.of(name) is Role.VAL and Role.TRAIN in own):
        for field in (*IMAGE_FIELDS, LABEL, TEXT):
            lacking = [name for name in ("train", val) if field not in own[name].columns]
            lacking = [name for name in lacking if field != IMAGE or own[name].image_lists is None]
            # Training without labels, to validate with them, is a method; the same with masks is a mistake.
            if own[val].images and (lacking == [val] or (lacking == ["train"] and field in IMAGE_FIELDS)):
                raise DataError(f"Of train and {val}, {lacking[0]} alone has no {field}. Add it, or set val_split=0.")
