"""How many tokens each sample will have, for `group_by_length` and `pack`. No image is decoded for that."""

import json
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

from datamodules.errors import OptionError
from datamodules.language.conversations import SYSTEM, as_messages, image_counts, turns_of, written_turns
from datamodules.language.encoders import Chat, Encoder, Example
from datamodules.sources.index import Contents, indexed
from datamodules.sources.naming import named_like
from datamodules.system.hashing import digest
from datamodules.system.progress import track
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ANSWER, MESSAGES, QUESTION, TEXT

_CHUNK = 1024  # samples; a table with more keeps its lengths in an index
_TRIAL_SIZES = np.array([(64, 64), (480, 640), (1100, 300)])
_SLACK = 2  # for each image, since the line breaks round its tokens may or may not merge with the text's


def token_counts(table: Table, encoder: Encoder, text_is_prompt: bool, image_sizes: Callable[[], Rows]) -> Rows:
    """At most so many. `image_sizes` gives those of all the samples' images, if the processor turns out to care."""
    rows = table.rows_at(np.arange(len(table)))
    images = np.array(image_counts(table, rows))
    lengths = _text_lengths(table, rows, images, encoder, text_is_prompt)
    if isinstance(encoder, Chat):
        sums = np.append(0, _image_lengths(encoder, int(images.sum()), image_sizes).cumsum())
        lengths = lengths + np.diff(sums[np.append(0, images.cumsum())])
    return lengths if encoder.max_length is None else np.minimum(lengths, encoder.max_length)


def _text_lengths(table: Table, rows: Rows, images: Rows, encoder: Encoder, text_is_prompt: bool) -> Rows:
    wanted = (
        MESSAGES,
        TEXT,
        SYSTEM,
        "source_text",
        *named_like(QUESTION, table.columns),
        *named_like(ANSWER, table.columns),
    )
    names = [name for name in wanted if name in table.columns]

    def text(sample: dict[str, object], count: int) -> str:
        try:
            if MESSAGES in sample:
                sample[MESSAGES] = as_messages(sample[MESSAGES], count)
            return encoder.text(turns_of(sample, count, text_is_prompt))
        except OptionError:
            raise
        except Exception:  # loading will report it
            return ""

    def measure() -> Iterator[pa.Table]:
        for start in track(range(0, len(rows), _CHUNK), "Counting tokens"):
            own = rows[start : start + _CHUNK]
            fields = {name: table.columns[name].take(own) for name in names}
            if MESSAGES in fields:
                fields[MESSAGES] = written_turns(table, own, list(fields[MESSAGES]))[0]
            samples = (dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True))
            texts = list(map(text, samples, images[start : start + _CHUNK].tolist()))
            options = encoder.special_tokens(max(texts, key=len)) if isinstance(encoder, Chat) else {}
            yield pa.table({"tokens": list(map(len, encoder.tokenizer(texts, verbose=False, **options)["input_ids"]))})

    if len(rows) <= _CHUNK:
        return np.asarray(next(measure())[0])
    vocabulary = json.dumps(encoder.tokenizer.get_vocab(), sort_keys=True)
    purpose = type(encoder.processor).__name__, encoder.processor.chat_template, digest(vocabulary), text_is_prompt
    contents = Contents("the lengths of the texts", [images, *map(table.hashes, names)])
    return np.concatenate([np.asarray(part[0]) for part in indexed(contents, (purpose, names), measure)])


def _image_lengths(encoder: Chat, count: int, image_sizes: Callable[[], Rows]) -> Rows:
    """What each image adds to the text's own tokens."""
    turns = as_messages([{"user": "?", "assistant": "!"}], 1)
    text = encoder.text(turns)
    plain = len(encoder.tokenizer(text, **encoder.special_tokens(text))["input_ids"])
    unlimited = Chat(encoder.processor, encoder.options, None)
    blanks = [Image.new("RGB", (width, height)) for height, width in _TRIAL_SIZES.tolist()]
    added = np.array([unlimited.dialogues([Example([each], turns)])["attention_mask"].sum() for each in blanks]) - plain
    if (added == added[0]).all() or not count:
        return np.full(count, added[0] + _SLACK)
    # This is how the processors tell vLLM the same.
    ask = getattr(encoder.processor, "_get_num_multimodal_tokens", None)
    if ask is None:
        raise OptionError(f"{type(encoder.processor).__name__} does not say how many tokens an image of a size has.")
    sizes, size_of = np.unique(np.concatenate([_TRIAL_SIZES, image_sizes()]), axis=0, return_inverse=True)
    # A bad file has no size, and loading will report it.
    told = np.array(ask(image_sizes=sizes.clip(min=2).tolist(), **encoder.options)["num_image_tokens"])[size_of]
    lengths: Rows = told[len(added) :] + (added - told[: len(added)]).max() + _SLACK
    return lengths
