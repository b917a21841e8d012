"""A split has a name, which is the user's, and a role, which says how it is loaded."""

from dataclasses import dataclass
from enum import StrEnum

from datamodules.table.stream import Stream
from datamodules.table.table import Table


class Role(StrEnum):
    TRAIN = "train"
    VAL = "val"
    TEST = "test"
    PREDICT = "predict"

    @classmethod
    def of(cls, name: str) -> "Role":
        """A split is named by its role, as "val" is, or by that and a name of the user's, as "val/shifted" is."""
        return cls(name.partition("/")[0])


SPLITS = ("train", "val", "test")  # those that a split file may name


@dataclass(frozen=True)
class Split:
    """The table of a `stream` has its columns, but no rows. Prediction may borrow another split's samples."""

    name: str
    role: Role
    table: Table
    stream: Stream | None = None
    borrowed_from: str | None = None

    @property
    def training(self) -> bool:
        return self.role is Role.TRAIN

    @property
    def set_name(self) -> str:
        """The user's name for it among several of its role, or else ""."""
        return self.name.partition("/")[2]
