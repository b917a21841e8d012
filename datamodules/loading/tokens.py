"""Turning a batch's texts into tokens, with one tokenizer or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from datamodules.errors import OptionError
from datamodules.system.optional import require
from datamodules.table.columns import Rows
from datamodules.table.fields import TEXT
from datamodules.workers.threads import tokenizer_lock

_UNLIMITED_LENGTH = 1 << 20  # tokenizers without a limit report a huge one


@dataclass(frozen=True)
class Tokenizers:
    """Each by the ending of its fields' names."""

    by_ending: Mapping[str, Any]

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, Mapping):
            named = {f"_{name}": each for name, each in given.items()}
        else:
            listed = given if isinstance(given, list | tuple) else [given]
            named = {f"_{number}" if number > 1 else "": each for number, each in enumerate(listed, start=1)}
        return cls({ending: _loaded(each) for ending, each in named.items()})

    def __call__(self, texts: Sequence[str | None]) -> dict[str, Rows]:
        return {
            name + ending: np.array(values, np.int64)
            for ending, tokenizer in self.by_ending.items()
            for name, values in _tokenize(tokenizer, [text or "" for text in texts]).items()
        }

    def after_edits(self, samples: list[Any], texts: Sequence[str], tokens: Mapping[str, Rows]) -> list[Any]:
        """The user's code got these `texts` and `tokens`. Tokens that it left alone follow a text that it edited."""

        def text_of(sample: Any, before: str) -> str:
            text = sample.get(TEXT) if isinstance(sample, Mapping) else None
            return text if isinstance(text, str) else before

        edited = list(map(text_of, samples, texts))
        if edited == list(texts):
            return samples
        anew, result = self(edited), []
        for slot, sample in enumerate(samples):
            kept = [name for name in tokens if isinstance(sample, Mapping) and name in sample]
            if kept and all(np.array_equal(sample[name], tokens[name][slot]) for name in kept):
                sample = {**sample, **{name: anew[name][slot] for name in kept}}
            result.append(sample)
        return result

    def padded_alike(self, fields: Mapping[str, Any]) -> dict[str, Rows]:
        """Tokens that were made for a part of the batch at a time. Nothing, if they have one length already."""
        result: dict[str, Rows] = {}
        for ending, tokenizer in self.by_ending.items():
            names = [name for name in getattr(tokenizer, "model_input_names", ()) if name + ending in fields]
            ids = fields[f"input_ids{ending}"] if "input_ids" in names else ()
            if any(each is None for each in ids) or len(set(map(len, ids))) < 2:
                continue
            with tokenizer_lock:
                padded = tokenizer.pad(
                    {name: [np.asarray(each).tolist() for each in fields[name + ending]] for name in names}
                )
            result |= {name + ending: np.array(padded[name], np.int64) for name in names}
        return result


def _loaded(given: Any) -> Any:
    if isinstance(given, str):
        return require("transformers", "tokenizer").AutoTokenizer.from_pretrained(given)
    if not callable(given):
        raise OptionError(f"A tokenizer must be a name or a callable, not {given!r:.60}. In YAML, give a _target_.")
    return given


def _tokenize(tokenizer: Any, texts: list[str]) -> Mapping[str, Any]:
    with tokenizer_lock:
        if hasattr(tokenizer, "model_max_length"):
            limited = tokenizer.model_max_length < _UNLIMITED_LENGTH
            tokens = tokenizer(texts, padding="max_length" if limited else True, truncation=limited)
        else:
            tokens = tokenizer(texts)
    by_name = tokens if isinstance(tokens, Mapping) else {"input_ids": tokens}
    arrays = {name: each.numpy() if hasattr(each, "numpy") else each for name, each in by_name.items()}
    if any(len(rows) != len(texts) or len({np.shape(row) for row in rows}) > 1 for rows in arrays.values()):
        raise OptionError(
            "A tokenizer gets a batch's list of texts, and must return a row for each, all of one length."
        )
    return arrays
