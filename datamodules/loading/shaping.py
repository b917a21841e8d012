"""What happens to samples once their images are loaded: text, the user's own steps, and their final keys."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from datamodules.errors import OptionError, suggest
from datamodules.system.hashing import Hashes, keyed
from datamodules.system.seeding import reseed
from datamodules.table.columns import Rows
from datamodules.table.fields import ID, LABEL, TEXT

_DROPOUT, _USER_STEPS = 1, 2  # keys that part these draws from the images'
_UNLIMITED_LENGTH = 1 << 20  # tokenizers without a limit report a huge one

_tokenizing = threading.Lock()  # a fast tokenizer keeps its padding settings in shared state
os.register_at_fork(before=_tokenizing.acquire, after_in_parent=_tokenizing.release, after_in_child=_tokenizing.release)


class Columns:
    """Samples held field by field, so that a batch needs no object for each."""

    def __init__(self, fields: dict[str, Any], count: int) -> None:
        self.fields, self._count = fields, count

    @classmethod
    def joined(cls, parts: Sequence["Columns"], order: Rows) -> "Columns":
        """The samples of parts with the same fields, end to end and then put in `order`."""
        fields: dict[str, Any] = {}
        for name in parts[0].fields:
            pieces = [part.fields[name] for part in parts]
            if all(isinstance(each, np.ndarray) and _kind(each) == _kind(pieces[0]) for each in pieces):
                fields[name] = np.concatenate(pieces)[order]
            else:
                values = [value for each in pieces for value in _per_sample(name, each)]
                fields[name] = [values[at] for at in order.tolist()]
        return cls(fields, len(order))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        fields = {name: _per_sample(name, values) for name, values in self.fields.items()}
        return ({name: values[slot] for name, values in fields.items()} for slot in range(self._count))


def _kind(values: Any) -> tuple[Any, ...]:
    return values.dtype, values.shape[1:]


def _per_sample(name: str, values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    return (
        values.tolist() if name == LABEL and values.ndim == 1 and values.dtype == np.int64 else torch.from_numpy(values)
    )


@dataclass(frozen=True)
class Shaping:
    """`as_tuple` lists the fields of a tuple; a lone name stands for that field's bare value."""

    as_tuple: Sequence[str] | str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    target_transform: Callable[[Any], Any] | None = None
    sample_transform: Callable[[Any], Any] | None = None
    prompt_dropout: float = 0.0
    tokenizer: Any = None
    with_id: bool = True

    @property
    def user_code(self) -> list[str]:
        return [name for name in ("target_transform", "sample_transform") if getattr(self, name)]

    def needed(self, columns: Collection[str]) -> Collection[str]:
        """The columns to read: making ids that a tuple then drops would slow small images down."""
        wanted = {self.as_tuple} if isinstance(self.as_tuple, str) else set(self.as_tuple or ())
        if wanted and wanted <= set(columns) and not self.sample_transform:
            return wanted
        return columns if self.with_id else set(columns) - {ID}

    def prepare_text(self, fields: dict[str, Any], seeds: Hashes) -> None:
        if TEXT not in fields:
            return
        if self.prompt_dropout:
            dropped = keyed(seeds, _DROPOUT) / 2.0**64 < self.prompt_dropout
            fields[TEXT] = ["" if drop else text for drop, text in zip(dropped, fields[TEXT], strict=True)]
        if self.tokenizer is not None:
            limited = self.tokenizer.model_max_length < _UNLIMITED_LENGTH
            with _tokenizing:
                tokens = self.tokenizer(fields[TEXT], padding="max_length" if limited else True, truncation=limited)
            fields.update({name: np.array(values, np.int64) for name, values in tokens.items()})

    def run_user_code(self, sample: Any, seed: int) -> Any:
        reseed(int(keyed(seed, _USER_STEPS)[0]))
        if self.target_transform and isinstance(sample, Mapping) and LABEL in sample:
            sample = {**sample, LABEL: self.target_transform(sample[LABEL])}
        elif self.target_transform and isinstance(sample, tuple | list) and len(sample) > 1:
            sample = (sample[0], self.target_transform(sample[1]), *sample[2:])
        if self.sample_transform and (sample := self.sample_transform(sample)) is None:
            raise TypeError("sample_transform returned None instead of the sample")
        return sample

    def present(self, fields: Any) -> Any:
        """A sample, or a batch, in the shape that the user asked for."""
        if not isinstance(fields, Mapping):
            return fields
        if isinstance(self.as_tuple, str):
            return fields[self.as_tuple]
        if self.as_tuple is not None:
            for name in set(self.as_tuple) - fields.keys():
                raise OptionError(f"as_tuple has {name!r}, which the samples have not. {suggest(name, fields)}")
            return tuple(fields[name] for name in self.as_tuple)
        return {self.rename.get(name, name): value for name, value in fields.items()} if self.rename else fields
