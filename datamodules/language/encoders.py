"""How each family of `transformers` processors is called, and where its labels come from."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image

from datamodules.errors import DataError, OptionError
from datamodules.language.conversations import ASSISTANT, PLACEHOLDER, USER, Turn, text_of, without_last_answer
from datamodules.language.templates import Rendered, Template, answer_places, end_of_text
from datamodules.system.optional import require
from datamodules.table.skipped import BadSampleError

IGNORED = -100  # the label that torch's losses pass over
Inputs = dict[str, Any]
T = TypeVar("T")


class Example(NamedTuple):
    """`text` is the sample's own field of that name."""

    images: list[Any]
    turns: list[Turn]
    text: str | None = None


@dataclass
class Encoder(ABC):
    """`options` are the user's, for each call of the processor."""

    processor: Any
    options: Mapping[str, Any]
    max_length: int | None
    writes_answers: ClassVar[bool] = True  # whether the model learns from labels, and generates

    @abstractmethod
    def prompts(self, examples: Sequence[Example]) -> Inputs:
        """For `generate`, so without each example's last answer."""

    @abstractmethod
    def dialogues(self, examples: Sequence[Example]) -> Inputs:
        """With `labels`."""

    def text(self, turns: list[Turn]) -> str:
        """What to count the tokens of."""
        return " ".join(map(text_of, turns))

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @cached_property
    def image_ids(self) -> set[int]:
        tokens = {
            str(token) for each in (self.processor, self.tokenizer) if (token := getattr(each, "image_token", None))
        }
        return set(self.tokenizer.convert_tokens_to_ids(sorted(tokens)))

    def call(self, **arguments: Any) -> Inputs:
        return dict(self.processor(**{"padding": True, "return_tensors": "pt", **arguments, **self.options}))

    def by_token(self, inputs: Inputs) -> list[str]:
        """The inputs that have a value for each token."""
        others, shape = self.processor.image_processor.model_input_names, inputs["input_ids"].shape
        return [
            name
            for name, value in inputs.items()
            if name not in others and not name.startswith("qformer") and getattr(value, "shape", ())[:2] == shape
        ]

    def truncated(self, inputs: Inputs) -> Inputs:
        """Text is cut from the end. An image that lost tokens would no longer match its features."""
        ids, limit = inputs["input_ids"], self.max_length
        if limit is None or ids.shape[1] <= limit:
            return inputs
        is_image = torch.isin(ids, torch.tensor(sorted(self.image_ids), dtype=ids.dtype))
        for slot in is_image[:, limit:].any(dim=1).nonzero().flatten().tolist():
            needed = int(is_image[slot].nonzero().max()) + 1
            raise BadSampleError(slot, f"its images end at token {needed}, and max_length={limit} would cut them")
        for slot in (inputs["labels"][:, :limit] == IGNORED).all(dim=1).nonzero().flatten().tolist():
            raise BadSampleError(slot, f"max_length={limit} would leave nothing of its answer")
        return inputs | {name: inputs[name][:, :limit].contiguous() for name in self.by_token(inputs)}

    def labelled(self, inputs: Inputs, texts: Sequence[Rendered], **options: Any) -> Inputs:
        plain = self.tokenizer([each.text for each in texts], return_offsets_mapping=True, verbose=False, **options)
        ids = inputs["input_ids"]

        def row(slot: int) -> torch.Tensor:
            offsets, labels = np.array(plain["offset_mapping"][slot]), torch.full_like(ids[slot], IGNORED)
            places = answer_places(texts[slot], plain["input_ids"][slot], offsets, ids[slot].tolist(), self.image_ids)
            labels[places] = ids[slot, places]
            return labels

        return self.truncated({**inputs, "labels": torch.stack(each_of(row, range(len(texts))))})

    def targets(self, answers: list[str]) -> torch.Tensor:
        """For a decoder that has a sequence of its own."""
        options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": self.max_length}
        tokens = self.tokenizer(answers, return_tensors="pt", return_attention_mask=True, **options)
        labels: torch.Tensor = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, IGNORED)
        return labels


class Chat(Encoder):
    """LLaVA, Gemma 3, Qwen2-VL and all others with a chat template."""

    def prompts(self, examples: Sequence[Example]) -> Inputs:
        texts = each_of(self._prompt, examples)
        return self._call(examples, texts, padding_side="left")

    def dialogues(self, examples: Sequence[Example]) -> Inputs:
        texts = each_of(lambda each: self._template.dialogue(each.turns), examples)
        inputs = self._call(examples, [each.text for each in texts], padding_side="right")
        return self.labelled(inputs, texts, **self.special_tokens(texts[0].text))

    def text(self, turns: list[Turn]) -> str:
        return self._template.dialogue(turns).text

    def special_tokens(self, text: str) -> dict[str, bool]:
        """Most templates start with BOS, and the tokenizer would add a second."""
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return {"add_special_tokens": False} if has_bos else {}

    def _prompt(self, example: Example) -> str:
        turns, token = without_last_answer(example.turns), str(getattr(self.processor, "image_token", PLACEHOLDER))
        if len(example.turns) == 1 and token in (example.text or ""):  # the user has formatted it
            return example.text or ""
        if not self.processor.chat_template:
            return token * len(example.images) + _exchange(turns)[0]
        return self._template.prompt(turns).text

    def _call(self, examples: Sequence[Example], texts: list[str], padding_side: str) -> Inputs:
        images = [each.images for each in examples] if any(each.images for each in examples) else None
        return self.call(images=images, text=texts, padding_side=padding_side, **self.special_tokens(texts[0]))

    @cached_property
    def _template(self) -> Template:
        if not self.processor.chat_template:
            raise OptionError(
                f"{type(self.processor).__name__} has no chat template, so it is unknown how the model wants its "
                "answers. Set the processor's chat_template."
            )
        return Template(self.processor)


class Suffixed(Encoder):
    """PaliGemma, whose processor makes the labels of a `suffix`."""

    def prompts(self, examples: Sequence[Example]) -> Inputs:
        return self._call(examples, [prompt for prompt, _ in _exchanges(examples)], padding_side="left")

    def dialogues(self, examples: Sequence[Example]) -> Inputs:
        prompts, answers = zip(*_exchanges(examples), strict=True)
        return self.truncated(self._call(examples, prompts, suffix=list(answers), padding_side="right"))

    def _call(self, examples: Sequence[Example], prompts: Sequence[str], **arguments: Any) -> Inputs:
        for slot in (slot for slot, each in enumerate(examples) if not each.images):
            raise BadSampleError(slot, f"it has no image, which {type(self.processor).__name__} needs")
        texts = [PLACEHOLDER * len(each.images) + prompt for each, prompt in zip(examples, prompts, strict=True)]
        return self.call(images=[each.images for each in examples], text=texts, **arguments)


class Queried(Encoder):
    """BLIP-2 and InstructBLIP. Their processors put the image's tokens before the text themselves."""

    def prompts(self, examples: Sequence[Example]) -> Inputs:
        prompts = [prompt for prompt, _ in _exchanges(examples)]
        return self._call(examples, prompts, prompts, "right" if self._has_decoder else "left")

    def dialogues(self, examples: Sequence[Example]) -> Inputs:
        prompts, answers = map(list, zip(*_exchanges(examples), strict=True))
        if self._has_decoder:
            return {**self._call(examples, prompts, prompts, "right"), "labels": self.targets(answers)}
        texts = [
            f"{prompt}{' ' if prompt else ''}{answer}{end_of_text(self.tokenizer)}"
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        rendered = [Rendered(text, [(len(prompt), len(text))]) for prompt, text in zip(prompts, texts, strict=True)]
        return self.labelled(self._call(examples, texts, prompts, "right"), rendered)

    def _call(self, examples: Sequence[Example], texts: list[str], prompts: list[str], padding_side: str) -> Inputs:
        inputs = self.call(images=_one_image_each(examples), text=texts, padding_side=padding_side)
        if "qformer_input_ids" in inputs:  # it must not read the answer, and counts its positions from the left
            options = {"padding": True, "padding_side": "right", "truncation": True, "return_tensors": "pt"}
            tokens = self.processor.qformer_tokenizer(prompts, **options)
            inputs |= {f"qformer_{name}": tokens[name] for name in ("input_ids", "attention_mask")}
        return inputs

    @cached_property
    def _has_decoder(self) -> bool:
        """Flan-T5 has one beside its encoder. Its tokenizer ends each text, where OPT's and Vicuna's leave it open."""
        return bool(self.tokenizer("a")["input_ids"][-1] == self.tokenizer.eos_token_id)


class Transcribing(Encoder):
    """TrOCR and Donut: an image in, and a text out."""

    def prompts(self, examples: Sequence[Example]) -> Inputs:
        return self.call(images=_one_image_each(examples))

    def dialogues(self, examples: Sequence[Example]) -> Inputs:
        return {**self.prompts(examples), "labels": self.targets([answer for _, answer in _exchanges(examples)])}


class Matching(Encoder):
    """CLIP, SigLIP and others that take an image and a text side by side, and no labels."""

    writes_answers: ClassVar[bool] = False

    def prompts(self, examples: Sequence[Example]) -> Inputs:
        if any(each.text is None and len(each.turns) > 1 for each in examples):
            raise OptionError(
                f"{type(self.processor).__name__} takes one text for each image, and no answers or conversations. "
                'Name that text, as in columns={"text": "question"}, and make the labels in your model.'
            )
        texts = [text_of(each.turns[0]) if each.text is None else each.text for each in examples]
        # Without a mask the model reads its padding, which must then not depend on the batch.
        padding = True if "attention_mask" in self.tokenizer.model_input_names else "max_length"
        limit = {} if self.max_length is None else {"max_length": self.max_length}
        return self.call(images=_one_image_each(examples), text=texts, padding=padding, truncation=True, **limit)

    dialogues = prompts


def encoder_for(given: Any, options: Mapping[str, Any], max_length: int | None) -> Encoder:
    processor = _loaded(given) if isinstance(given, str) else given
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise OptionError(
            f"processor must have both an image processor and a tokenizer, which {type(processor).__name__} has not. "
            "Load the model's own processor class. For CLIP's towers, use tokenizer= and train_transform=."
        )
    return _family(processor)(processor, options, max_length)


def _family(processor: Any) -> type[Encoder]:
    if hasattr(processor, "num_query_tokens"):
        return Queried
    if "suffix" in inspect.signature(processor.__call__).parameters or "PaliGemma" in type(processor).__name__:
        return Suffixed
    if processor.chat_template or getattr(processor, "image_token", None):
        return Chat
    return Transcribing if "labels" in processor(images=Image.new("RGB", (64, 64)), text="a") else Matching


def _loaded(name: str) -> Any:
    transformers = require("transformers", "A processor")
    processor = transformers.AutoProcessor.from_pretrained(name)
    is_half = not hasattr(processor, "image_processor") and hasattr(processor, "model_max_length")
    if is_half and transformers.AutoConfig.from_pretrained(name).model_type == "vision-encoder-decoder":
        return transformers.TrOCRProcessor(transformers.AutoImageProcessor.from_pretrained(name), processor)
    return processor


def each_of(make: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
    """An error names the slot of the value that caused it."""
    results: list[T] = []
    for slot, value in enumerate(values):
        try:
            results.append(make(value))
        except OptionError:
            raise
        except Exception as error:  # a template raises Jinja's own for turns that it does not allow
            raise BadSampleError(slot, str(error)) from error
    return results


def _exchanges(examples: Sequence[Example]) -> list[tuple[str, str]]:
    return each_of(lambda each: _exchange(each.turns), examples)


def _exchange(turns: list[Turn]) -> tuple[str, str]:
    if [turn["role"] for turn in turns] not in ([USER], [USER, ASSISTANT]):
        raise DataError("it has more than a question and its answer, which a processor needs a chat template for")
    return text_of(turns[0]), "".join(map(text_of, turns[1:]))


def _one_image_each(examples: Sequence[Example]) -> list[Any]:
    for slot in (slot for slot, each in enumerate(examples) if len(each.images) != 1):
        raise BadSampleError(slot, f"it has {len(examples[slot].images)} images, but the processor takes one")
    return [each.images[0] for each in examples]
