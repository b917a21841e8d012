"""All of a module's samples: labelled under one class map, and split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from datamodules import labels
from datamodules.errors import DataError, OptionError, ResumeError
from datamodules.options import Options
from datamodules.splits import assignment as splits
from datamodules.splits.fingerprint import Fingerprint, fingerprint
from datamodules.system.seeding import random_states_kept
from datamodules.table import Stream, Table
from datamodules.table.fields import IMAGE_FIELDS, LABEL, TEXT
from datamodules.table.skipped import Skipped

CATALOGUE_OPTIONS = (
    "classes label_type val_split test_split split_seed stratify group_by folds fold split_file subset".split()
)


@dataclass(frozen=True)
class Catalogue:
    """Every split has a table, and "predict" is always among them. A stream's table has no rows."""

    tables: Mapping[str, Table]
    streams: Mapping[str, Stream] = field(default_factory=dict)

    @classmethod
    def of(
        cls, found: Mapping[str, Table | Stream], options: Options, classes: Sequence[str] | None, skipped: Skipped
    ) -> "Catalogue":
        """From the data's own splits."""
        streams = {split: each for split, each in found.items() if isinstance(each, Stream)}
        own = {split: each.template if isinstance(each, Stream) else each for split, each in found.items()}
        if not own:
            raise OptionError("There is no data: set train, val, test or predict.")
        if empty := [split for split, table in own.items() if not len(table) and split not in streams]:
            raise DataError(f"The {empty[0]} data has no samples.")
        own = labels.encode(own, classes, options.label_type, skipped)
        if {"train", "val"} <= own.keys() and options.val_split != 0:
            _check_same_fields(own)
        tables = splits.split(own, options)
        # Prediction takes a test split however it was made, but val and train only as the data has them.
        candidates = {"test": tables["test"], **own} if "test" in tables else own
        source = next(name for name in ("predict", "test", "val", "train") if name in candidates)
        tables["predict"] = candidates[source]
        streams |= {"predict": streams[source]} if source in streams else {}
        catalogue = cls(tables, streams)
        catalogue._check_target_transform(options)
        return catalogue

    @property
    def classes(self) -> list[str] | None:
        classes = self.tables["predict"].classes
        return None if classes is None else list(classes)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.tables)

    def under(self, classes: Sequence[str] | None) -> "Catalogue":
        """With the class map that a checkpoint was trained with."""
        if classes is None or list(classes) == self.classes:
            return self
        try:
            return replace(self, tables={split: labels.renumber(each, classes) for split, each in self.tables.items()})
        except OptionError as error:
            raise ResumeError(f"The checkpoint was trained on other classes. {error}") from None

    def _check_target_transform(self, options: Options) -> None:
        count = len(self.classes or ())
        if (
            options.target_transform
            and count > 1
            and any(each.class_indices is not None for each in self.tables.values())
        ):
            with random_states_kept():
                targets = map(repr, map(options.target_transform, range(count)))
                first = next(targets)
                if all(target == first for target in targets):
                    raise OptionError(
                        f"target_transform maps every class to {first}. It gets the class index, not the name."
                    )


def _check_same_fields(own: Mapping[str, Table]) -> None:
    for name in (*IMAGE_FIELDS, LABEL, TEXT):
        lacking = [split for split in ("train", "val") if name not in own[split].columns]
        # Training without labels, to validate with them, is a method; the same with masks is a mistake.
        if own["val"].images and (lacking == ["val"] or (lacking == ["train"] and name in IMAGE_FIELDS)):
            raise DataError(f"Of train and val, {lacking[0]} alone has no {name}. Add it, or set val_split=0.")
