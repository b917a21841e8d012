"""Captions: dropping some in training, and turning them into tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.system.hashing import Hashes, keyed
from datamodules.table.columns import Rows
from datamodules.table.fields import TEXT
from datamodules.workers.threads import tokenizer_lock

_DROPOUT = 1  # a key that parts these draws from the images'
_UNLIMITED_LENGTH = 1 << 20  # tokenizers without a limit report a huge one


def with_dropout(texts: Sequence[str], seeds: Hashes, probability: float) -> list[str]:
    dropped = keyed(seeds, _DROPOUT) / 2.0**64 < probability
    return ["" if drop else text for drop, text in zip(dropped, texts, strict=True)]


def tokenize(tokenizer: Any, texts: Sequence[str]) -> dict[str, Rows]:
    limited = tokenizer.model_max_length < _UNLIMITED_LENGTH
    with tokenizer_lock:
        tokens = tokenizer(list(texts), padding="max_length" if limited else True, truncation=limited)
    return {name: np.array(values, np.int64) for name, values in tokens.items()}


def retokenized(tokenizer: Any, samples: list[Any], texts: Sequence[str], tokens: Mapping[str, Rows]) -> list[Any]:
    """After the user's code, which got these `texts` and `tokens`: those that it left alone follow an edited text."""

    def text_of(sample: Any, before: str) -> str:
        text = sample.get(TEXT) if isinstance(sample, Mapping) else None
        return text if isinstance(text, str) else before

    edited = list(map(text_of, samples, texts))
    if edited == list(texts):
        return samples
    anew, result = tokenize(tokenizer, edited), []
    for slot, sample in enumerate(samples):
        kept = [name for name in tokens if isinstance(sample, Mapping) and name in sample]
        if kept and all(np.array_equal(sample[name], tokens[name][slot]) for name in kept):
            sample = {**sample, **{name: anew[name][slot] for name in kept}}
        result.append(sample)
    return result


def padded_alike(tokenizer: Any, fields: Mapping[str, Any]) -> dict[str, Rows]:
    """Tokens that were made for a part of the batch at a time. Nothing, if they have one length already."""
    tokens = {name: fields[name] for name in tokenizer.model_input_names if name in fields}
    ids = tokens.get("input_ids", ())
    if any(each is None for each in ids) or len(set(map(len, ids))) < 2:
        return {}
    with tokenizer_lock:
        padded = tokenizer.pad({name: [np.asarray(each).tolist() for each in rows] for name, rows in tokens.items()})
    return {name: np.array(padded[name], np.int64) for name in tokens}
