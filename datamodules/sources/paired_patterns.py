"""Pairs whose files are found by a pattern for each field."""

from collections.abc import Collection, Mapping
from pathlib import Path

from datamodules.errors import DataError, OptionError
from datamodules.sources import listing, patterns
from datamodules.sources.naming import (
    splits_meant,
)
from datamodules.table.fields import IMAGE, IMAGE_FIELDS

PartnerFiles = dict[str, dict[str, str]]  # for each field, a path from the root by the key that joins partners


def files_by_patterns(root: Path, given: Mapping[str, str | None], ignore: Collection[str]) -> dict[str, PartnerFiles]:
    """Files are joined on `{id}`. Where only the image's pattern has a `{split}`, its partners follow it."""
    wanted = {field: str(each) for field, each in given.items() if each}
    if IMAGE not in wanted or not all("{id}" in each for each in wanted.values()):
        raise OptionError(
            "With patterns in folders=, the image and each partner need one, with the {id} that joins them."
        )
    by_split: dict[str, PartnerFiles] = {}
    fitting = {
        field: patterns.matches(
            root, each, listing.is_picture if _is_open_ended(each) and field in IMAGE_FIELDS else _any_file, ignore
        )
        for field, each in wanted.items()
    }
    partners = {name for field, found in fitting.items() if field != IMAGE for name in found}
    if not fitting[IMAGE].keys() <= partners:  # "{id}.png" also fits what "{id}_mask.png" does
        fitting[IMAGE] = {name: fields for name, fields in fitting[IMAGE].items() if name not in partners}
    for field in sorted(wanted, key=IMAGE.__ne__):
        found = fitting[field]
        written = sorted({each["split"] for each in found.values() if "split" in each})
        split_of = splits_meant(
            written, None, f"The pattern's {{split}} in {root}", "leave the others out with ignore="
        )
        of_image = {id: split for split, files in by_split.items() for id in files.get(IMAGE, ())}
        for name, fields in found.items():
            split = split_of[fields["split"]] if written else of_image.get(fields["id"], "train")
            files = by_split.setdefault(split, {IMAGE: {}}).setdefault(field, {})
            if files.setdefault(fields["id"], name) != name:
                raise DataError(
                    f"{root / files[fields['id']]} and {root / name} have the same {{id}}. Narrow the pattern."
                )
    for split in by_split.keys() & {"train", "val"}:  # which may not lack a field
        by_split[split] = {field: by_split[split].get(field, {}) for field in (IMAGE, *wanted)}
    return by_split


def _is_open_ended(pattern: str) -> bool:
    """One that names its suffix takes files of any kind, such as those for a `loader`."""
    return pattern.endswith(("*", "}"))


def _any_file(root: Path, name: str) -> bool:
    return True
