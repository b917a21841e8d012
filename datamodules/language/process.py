"""The collation of a module that has a processor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.collate import Collate
from datamodules.errors import DataError, OptionError, summarize
from datamodules.language.conversations import ASSISTANT, is_blank, is_learnt, turns_of
from datamodules.language.encoders import Encoder, Example, Transcribing, each_of
from datamodules.language.packing import packed
from datamodules.sources.naming import named_like
from datamodules.table import Table
from datamodules.table.fields import ANSWER, IMAGE, IMAGES, MESSAGES, QUESTION, TEXT
from datamodules.table.samples import Columns
from datamodules.table.split import Role


@dataclass(kw_only=True)
class Process(Collate):
    """Replaces the images with the processor's output; ids, texts and metadata stay. `budget` is that of a pack."""

    encoder: Encoder
    role: Role
    text_is_prompt: bool
    budget: int | None = None

    def fields(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        samples = Columns.of_fields(dict(fields), len(next(iter(fields.values())))).samples
        examples, encoder = each_of(self._example, samples), self.encoder
        has_answers = any(each.turns[-1]["role"] == ASSISTANT for each in examples)
        if self.role is Role.PREDICT or not encoder.writes_answers or not (has_answers or self.role is Role.TRAIN):
            inputs = encoder.prompts(examples)
        else:
            each_of(self._check_answers, examples)
            inputs = encoder.dialogues(examples)
        inputs = inputs if self.budget is None else packed(encoder, inputs, self.budget)
        rest = Collate().fields({name: values for name, values in fields.items() if name not in (IMAGE, IMAGES)})
        return {**rest, **inputs}

    def _check_answers(self, example: Example) -> None:
        """A blank line is a true reading of an image, but no answer to a question."""
        answers = list(filter(is_learnt, example.turns))
        if not answers or (all(map(is_blank, answers)) and not isinstance(self.encoder, Transcribing)):
            raise DataError("it has no answer to learn from")

    def _example(self, sample: Mapping[str, Any]) -> Example:
        images = list(sample.get(IMAGES) or ()) if sample.get(IMAGE) is None else [sample[IMAGE]]
        has_floats = any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in images)
        if has_floats and self.encoder.options.get("do_rescale", True):
            raise OptionError("The processor scales the pixels itself, so end the transform in a PIL image or bytes.")
        text = None if isinstance(sample.get(MESSAGES), list) else sample.get(TEXT)
        return Example(images, turns_of(sample, len(images), self.text_is_prompt), text)


def check_texts(table: Table, encoder: Encoder, training: bool, text_is_prompt: bool) -> None:
    """Whether a split has what the processor needs. Only generating from an image alone needs no text."""
    names = table.columns
    if MESSAGES in names or table.items is not None:
        return
    questions = [table.take(name, np.arange(min(1, len(table)))) for name in named_like(QUESTION, names)[:1]]
    has_text = TEXT in names or any(isinstance(first, str) for each in questions for first in each)
    has_answers = named_like(ANSWER, names) or ("source_text" if text_is_prompt else TEXT) in names
    if training and encoder.writes_answers and not has_answers:
        raise OptionError(
            f"Training needs answers, captions or conversations, but the data has only {summarize(names, 20)}. "
            'Name them, as in columns={"answer": "reply"}.'
        )
    if not has_text and not encoder.writes_answers:
        raise OptionError("The data has no prompts. List them in prompts=, or name their column there.")
