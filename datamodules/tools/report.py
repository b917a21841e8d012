"""What `check` found, as text and as JSON."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_SHOWN = 10


class Problem(NamedTuple):
    id: str
    message: str


class Copy(NamedTuple):
    id: str
    split: str
    classes: list[str]
    load: Callable[[], Image.Image]

    def __repr__(self) -> str:
        return f"{self.id} ({', '.join([self.split, *self.classes])})"


@dataclass
class Report:
    """`mean` and `std` are those of the training images, from 0 to 1. `sizes` counts each width and height."""

    samples: dict[str, int] = field(default_factory=dict)
    unreadable: list[Problem] = field(default_factory=list)
    incomplete: list[Problem] = field(default_factory=list)
    mended: list[Problem] = field(default_factory=list)
    leaks: list[list[Copy]] = field(default_factory=list)
    conflicts: list[list[Copy]] = field(default_factory=list)
    duplicates: list[list[Copy]] = field(default_factory=list)
    class_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no broken samples and no leaks."""
        return not (self.unreadable or self.incomplete or self.leaks)

    @property
    def problems(self) -> dict[str, list[Problem]]:
        mended = {"Images with boxes that are clipped or dropped": self.mended} if self.mended else {}
        return {"Unreadable files": self.unreadable, "Missing partners or labels": self.incomplete, **mended}

    @property
    def copies(self) -> dict[str, list[list[Copy]]]:
        return {
            "Leaks between splits": self.leaks,
            "One image under two labels": self.conflicts,
            "Duplicates within a split": self.duplicates,
        }

    def add_copies(self, copies: list[Copy]) -> None:
        splits = Counter(copy.split for copy in copies)
        if len(splits.keys() - {"predict"}) > 1:
            self.leaks.append(copies)
        if len({tuple(copy.classes) for copy in copies if copy.classes}) > 1:
            self.conflicts.append(copies)
        elif max(splits.values()) > 1:
            self.duplicates.append(copies)

    def size_range(self) -> dict[str, list[int]]:
        """The least, median and greatest width and height."""
        sides = np.array(list(self.sizes.elements())).T
        return {
            name: np.percentile(each, (0, 50, 100)).astype(int).tolist()
            for name, each in zip(("width", "height"), sides, strict=False)
        }

    def to_json(self) -> dict[str, Any]:
        def listed(groups: list[list[Copy]]) -> list[list[dict[str, Any]]]:
            return [
                [{"id": each.id, "split": each.split, "classes": each.classes} for each in group] for group in groups
            ]

        return {
            "ok": self.ok,
            "samples": self.samples,
            "unreadable": [each._asdict() for each in self.unreadable],
            "incomplete": [each._asdict() for each in self.incomplete],
            "mended": [each._asdict() for each in self.mended],
            "leaks": listed(self.leaks),
            "conflicts": listed(self.conflicts),
            "duplicates": listed(self.duplicates),
            "class_counts": self.class_counts,
            "sizes": self.size_range(),
            "mean": self.mean,
            "std": self.std,
        }

    def __str__(self) -> str:
        lines = ["Samples: " + ", ".join(f"{split} {count:,}" for split, count in self.samples.items())]
        for split, counts in self.class_counts.items():
            rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
            lines.append(
                f"Classes in {split}: {len(counts)}, "
                f"from {counts[rarest]:,} ({rarest}) to {counts[commonest]:,} ({commonest})"
            )
        lines += [
            f"{name.title()}: {least} to {most}, median {median}"
            for name, (least, median, most) in self.size_range().items()
        ]
        if self.mean:
            lines.append(f"Channel mean {self.mean}, standard deviation {self.std}")
        findings = {title: [each.message for each in problems] for title, problems in self.problems.items()}
        findings |= {
            title: [" = ".join(map(str, group[:_SHOWN])) for group in groups] for title, groups in self.copies.items()
        }
        for title, found in findings.items():
            lines += [f"{title}: {len(found) or 'none'}", *(f"  {each}" for each in found[:_SHOWN])]
            if len(found) > _SHOWN:
                lines.append(f"  and {len(found) - _SHOWN} more")
        return "\n".join(lines)
