"""A conversation as text, and where in that text, and among its tokens, the assistant speaks."""

import re
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError, OptionError
from datamodules.language.conversations import ASSISTANT, USER, Turn, is_learnt
from datamodules.table.columns import Rows

_MARK = "\ue000answer\ue001"  # private-use characters, which no template treats specially
_CONTEXT = 4  # tokens before an answer, which tell it from the same words in a question


class Rendered(NamedTuple):
    """`answers` are spans of the text, each with its end token."""

    text: str
    answers: list[tuple[int, int]]


class Template:
    """Few templates mark the assistant's turns. So each is rendered once more, with a mark in place of each answer."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer

    def prompt(self, turns: list[Turn]) -> Rendered:
        return Rendered(self._text(turns, add_generation_prompt=True), [])

    def dialogue(self, turns: list[Turn]) -> Rendered:
        text = self._text(turns)
        marked = [_marked(turn) if turn["role"] == ASSISTANT else turn for turn in turns]
        first, *between = self._text(marked).split(_MARK)
        if len(between) != sum(turn["role"] == ASSISTANT for turn in turns) or not text.startswith(first):
            raise DataError("the chat template rewrites its turns, so the answers cannot be found in the text")
        result, answers, start = first, [], len(first)
        for number, after in enumerate(between, start=1):
            end = len(text) - len(after) if number == len(between) else text.find(after, start)
            if end < start or not text.startswith(after, end):
                raise DataError("the chat template rewrites its turns, so the answers cannot be found in the text")
            # A model that is never taught to stop goes on for ever, and some templates have no token for that.
            after_answer = after if self._ending(after) else self._end_of_text + after
            begins = len(result) if self._prompt_ends_in_space else len(result.rstrip(" "))
            result += text[start:end]
            answers.append((begins, len(result) + self._ending(after_answer)))
            result, start = result + after_answer, end + len(after)
        spoken = (turn for turn in turns if turn["role"] == ASSISTANT)
        return Rendered(result, [span for span, turn in zip(answers, spoken, strict=True) if is_learnt(turn)])

    def _text(self, turns: list[Turn], **options: Any) -> str:
        return str(self._processor.apply_chat_template(turns, tokenize=False, **options))

    def _ending(self, after: str) -> int:
        """How much of what follows an answer is its end token, if any."""
        found = self._end_tokens.match(after)
        return found.end() if found else 0

    @cached_property
    def _end_tokens(self) -> re.Pattern[str]:
        """Any special token, but for one that opens the user's turn."""
        tokens = {*self._tokenizer.get_added_vocab(), *self._tokenizer.all_special_tokens}
        question = {"role": USER, "content": [{"type": "text", "text": "?"}]}
        last = self._text([question, _marked({"role": ASSISTANT})]).rpartition(_MARK)[2].lstrip()
        ends = [token for token in tokens if token.strip() and last.startswith(token)] + [self._tokenizer.eos_token]
        return re.compile(
            rf"\s*(?:{'|'.join(map(re.escape, sorted(filter(None, ends), key=len, reverse=True))) or '(?!)'})"
        )

    @cached_property
    def _prompt_ends_in_space(self) -> bool:
        """If not, the space before an answer is the model's to write."""
        return self.prompt([{"role": USER, "content": [{"type": "text", "text": "?"}]}]).text.endswith(" ")

    @property
    def _end_of_text(self) -> str:
        return end_of_text(self._tokenizer)


def end_of_text(tokenizer: Any) -> str:
    if not tokenizer.eos_token:
        raise OptionError("The tokenizer has no eos_token, so an answer cannot be ended. Give it one.")
    return str(tokenizer.eos_token)


def _marked(turn: Turn) -> Turn:
    return {"role": turn["role"], "content": [{"type": "text", "text": _MARK}]}


def answer_places(rendered: Rendered, plain: list[int], offsets: Rows, ids: list[int], images: set[int]) -> Rows:
    """The places of the answers among the processor's `ids`. `plain` and `offsets` are the tokens of the text itself.

    The processor has widened each image's token, so the answers are looked for, the last one first.
    """
    haystack, before, places = _as_string(ids), len(ids), []
    for start, end in reversed(rendered.answers):
        own = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        first = lead = int(own[0])
        while lead > max(0, first - _CONTEXT) and plain[lead - 1] not in images:
            lead -= 1
        before = haystack.rfind(_as_string(plain[lead : own[-1] + 1]), 0, before)
        if before < 0:
            raise DataError("an answer is not among the processor's tokens; truncate with max_length= alone")
        places.append(own - lead + before)
        before += first - lead
    return np.concatenate(places)


def _as_string(ids: list[int]) -> str:
    """Strings can be searched for a run of values, and lists cannot."""
    return "".join(map(chr, ids))
