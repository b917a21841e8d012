"""Conversations as they are written, and captions and questions, in the one form that chat templates take."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.errors import DataError
from datamodules.sources.arrow import is_conversation
from datamodules.sources.naming import ROLES, named_like
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ANSWER, IMAGE, MESSAGES, QUESTION, TEXT

Turn = dict[str, Any]  # a "role", and as its "content" a list of parts: {"type": "image"} or {"type": "text", …}
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
PLACEHOLDER = "<image>"


def image_counts(table: Table, rows: Rows) -> list[int]:
    lists = table.image_lists
    counts: list[int] = (
        np.full(len(rows), int(IMAGE in table.columns)) if lists is None else lists.counts[rows]
    ).tolist()
    return counts


def written_turns(table: Table, rows: Rows, messages: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The arguments of `as_messages` for each row. TRL may keep the last turns in a column of their own."""
    if "completion" in table.columns:
        endings = table.columns["completion"].take(rows)
        messages = [
            [*start, *end] if isinstance(start, list) and isinstance(end, list) and is_conversation(end) else start
            for start, end in zip(messages, endings, strict=True)
        ]
    return list(messages), image_counts(table, rows)


def as_messages(written: Any, images: int) -> list[Turn]:
    """If the turns mark no place for the images, those open the user's first."""
    if isinstance(written, str):
        written = json.loads(written)
    if isinstance(written, dict) and all(isinstance(each, list) for each in written.values()):
        written = [dict(zip(written, values, strict=True)) for values in zip(*written.values(), strict=True)]
    if not isinstance(written, list) or not written:
        raise DataError(f"its conversation is not a list of turns, but {written!r:.60}")
    turns = [turn for each in written for turn in _turns(each)]
    if any(part["type"] == IMAGE for turn in turns if turn["role"] == ASSISTANT for part in turn["content"]):
        raise DataError("one of its answers has a place for an image, but a model can learn to write only text")
    numbers = [part.pop("index") for turn in turns for part in turn["content"] if "index" in part]
    if numbers != list(range(len(numbers))):
        raise DataError(f"its turns take the images in the order {numbers}. List the images in that order instead")
    places = sum(part["type"] == IMAGE for turn in turns for part in turn["content"])
    first = next((turn for turn in turns if turn["role"] == USER), None)
    if not places and first is not None:
        first["content"] = [*({"type": IMAGE} for _ in range(images)), *first["content"]]
    elif places != images:
        hint = '. If the turns name them, set columns={"images": "messages.content.image"}' if not images else ""
        raise DataError(f"its conversation has places for {places} images, but it has {images}{hint}")
    return turns


def _turns(written: Any) -> list[Turn]:
    # Arrow gives every record the keys of all the others.
    given = {key: value for key, value in written.items() if value is not None} if isinstance(written, dict) else {}
    if USER in given and ASSISTANT in given:
        return [{"role": role, "content": _parts(given[role])} for role in (USER, ASSISTANT)]
    role, content = given.pop("role", given.pop("from", None)), given.pop("content", given.pop("value", None))
    if not isinstance(role, str) or (content is None and not given):
        raise DataError(f'a turn needs "role" and "content", or "from" and "value", but is {written!r:.80}')
    role = role.strip().lower()
    return [{"role": ROLES.get(role, role), "content": _parts([] if content is None else content), **given}]


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [part for each in content for part in _parts(each)]
    if isinstance(content, dict):
        kind = content.get("type") or (TEXT if content.get(TEXT) is not None else IMAGE)
        if kind != TEXT and not kind.startswith(IMAGE):
            raise DataError(f"its conversation has a part of the type {kind!r}, but only text and images can be loaded")
        if kind == TEXT:
            return _parts(content.get(TEXT) or "")
        return [{"type": IMAGE} if content.get("index") is None else {"type": IMAGE, "index": content["index"]}]
    if "<video>" in str(content):
        raise DataError("its conversation has a place for a video, but only text and images can be loaded")
    first, *others = str(content).split(PLACEHOLDER)
    if not others:
        return [{"type": TEXT, TEXT: first}]
    # The line break beside a placeholder is LLaVA's format. Each template has its own.
    parts: list[dict[str, Any]] = []
    for number, text in enumerate([first, *others]):
        if number:
            parts.append({"type": IMAGE})
        if text.strip():
            parts.append({"type": TEXT, TEXT: text.strip("\n")})
    return parts


def turns_of(sample: Mapping[str, Any], images: int, text_is_prompt: bool) -> list[Turn]:
    """The conversation that a sample stands for. A caption answers a turn that has nothing but the images."""
    turns, system = _dialogue_of(sample, images, text_is_prompt), sample.get(SYSTEM)
    if isinstance(system, str) and system.strip() and turns[0]["role"] != SYSTEM:
        return [{"role": SYSTEM, "content": _parts(system)}, *turns]
    return turns


def _dialogue_of(sample: Mapping[str, Any], images: int, text_is_prompt: bool) -> list[Turn]:
    if isinstance(messages := sample.get(MESSAGES), list):
        return as_messages(messages, images)  # a sample_transform may have written them anew
    question, answer = (_value(sample, named_like(field, sample)) for field in (QUESTION, ANSWER))
    if text_is_prompt:
        question = sample.get(TEXT) if sample.get(TEXT) is not None else question
        answer = sample.get("source_text") if answer is None else answer
    elif answer is None:
        answer = sample.get(TEXT)
    elif question is None:
        question = sample.get(TEXT)
    if isinstance(question, list):
        if not isinstance(answer, list) or len(answer) != len(question):
            raise DataError("it has several questions, but not as many answers. Name their column in prompts=")
        return as_messages(
            [{USER: own, ASSISTANT: str(said)} for own, said in zip(question, answer, strict=True)], images
        )
    turns = [{"role": USER, "content": question or []}]
    return as_messages(
        turns if answer is None else [*turns, {"role": ASSISTANT, "content": _most_given(answer)}], images
    )


def _value(sample: Mapping[str, Any], names: list[str]) -> Any:
    value: Any = next((sample[name] for name in names if sample[name] is not None), [])
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    return None if value == [] else value


def _most_given(answer: Any) -> str:
    """VQA lists the answers of several people."""
    answers = answer if isinstance(answer, list) else [answer]
    answers = [each.get(ANSWER, each) if isinstance(each, dict) else each for each in answers]
    # Beside 2.5 in one column, 2 has become 2.0.
    texts = [str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in answers]
    return Counter(texts).most_common(1)[0][0]


def text_of(turn: Turn) -> str:
    return "".join(part.get(TEXT, "") for part in turn["content"])


def is_learnt(turn: Turn) -> bool:
    """An answer with a weight of 0, as OpenAI's format has it, is only context."""
    return turn["role"] == ASSISTANT and turn.get("weight") != 0


def is_blank(turn: Turn) -> bool:
    return not text_of(turn).strip() and not turn.get("tool_calls")


def without_last_answer(turns: list[Turn]) -> list[Turn]:
    return turns[:-1] if turns[-1]["role"] == ASSISTANT and len(turns) > 1 else turns
