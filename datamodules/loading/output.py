"""The keys, or the order, in which the user gets a batch's fields."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from datamodules.errors import OptionError, suggest
from datamodules.loading.targets import TARGETS, with_targets
from datamodules.table.fields import ID


@dataclass(frozen=True)
class OutputFormat:
    """`as_tuple` lists the fields of a tuple; a lone name stands for that field's bare value.

    Fields that are `elsewhere`, in another split, may be renamed without being here.
    """

    as_tuple: Sequence[str] | str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    with_id: bool = True
    elsewhere: Collection[str] = ()

    def needed(self, columns: Collection[str]) -> Collection[str]:
        """The columns to read: making ids that a tuple then drops would slow small images down."""
        wanted = {self.as_tuple} if isinstance(self.as_tuple, str) else set(self.as_tuple or ())
        return wanted if wanted and wanted <= set(columns) else self.shown(columns)

    def shown(self, columns: Collection[str]) -> Collection[str]:
        """The columns that a sample has before it is formatted."""
        return columns if self.with_id else set(columns) - {ID}

    def format(self, fields: Any) -> Any:
        """A sample, or a batch, in the shape that the user asked for."""
        if not isinstance(fields, Mapping):
            if self.rename:
                raise OptionError("rename needs samples that are dicts. Name their members in sample_transform.")
            return fields
        if isinstance(self.as_tuple, str):
            return fields[self.as_tuple]
        if self.as_tuple is None:
            return self._renamed(fields) if self.rename else fields
        fields = with_targets(fields) if TARGETS in self.as_tuple else fields
        if missing := [name for name in self.as_tuple if name not in fields]:
            raise OptionError(f"as_tuple has {missing[0]!r}, which the samples have not. {suggest(missing[0], fields)}")
        return tuple(fields[name] for name in self.as_tuple)

    def _renamed(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        if missing := [name for name in self.rename if name not in fields and name not in self.elsewhere]:
            raise OptionError(f"rename has {missing[0]!r}, which the samples have not. {suggest(missing[0], fields)}")
        renamed = {self.rename.get(name, name): value for name, value in fields.items()}
        if len(renamed) < len(fields):
            raise OptionError(f"rename={dict(self.rename)} gives two fields one key.")
        return renamed
