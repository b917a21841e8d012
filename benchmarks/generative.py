"""Diffusion and vision-language data, as the libraries' own training code loads it."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchvision import transforms as v1

from benchmarks.peers import stock

SDXL_SIDE = 1024
SDXL_FLOATS = [v1.ToTensor(), v1.Normalize([0.5], [0.5])]


def diffusers_sdxl(manifest: Path, tokenizers: list[Any], batch_size: int) -> Iterable[Any]:
    """The steps of diffusers' SDXL scripts, on a Hugging Face dataset. They have no buckets, and crop squares."""
    resize, floats = v1.Resize(SDXL_SIDE), v1.Compose(SDXL_FLOATS)

    def load(image: Any) -> tuple[Any, ...]:
        image = image.convert("RGB")
        original_size, image = (image.height, image.width), resize(image)
        image = v1.functional.hflip(image) if random.random() < 0.5 else image
        top, left, *size = v1.RandomCrop.get_params(image, (SDXL_SIDE, SDXL_SIDE))
        return floats(v1.functional.crop(image, top, left, *size)), original_size, (top, left)

    def apply(rows: dict[str, Any]) -> dict[str, Any]:
        names = "pixel_values", "original_sizes", "crop_top_lefts"
        fields = dict(zip(names, zip(*map(load, rows["image"]), strict=True), strict=True))
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return fields | {f"ids_{at}": each(rows["text"], **options).input_ids for at, each in enumerate(tokenizers)}

    return stock(_dataset(manifest, "image").with_transform(apply), batch_size)


def trl(manifest: Path, processor: Any, batch_size: int) -> Iterable[Any]:
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    return stock(_dataset(manifest, "images"), batch_size, collate_fn=DataCollatorForVisionLanguageModeling(processor))


def _dataset(manifest: Path, column: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    kind = datasets.Image() if column == "image" else datasets.List(datasets.Image())
    return datasets.Dataset.from_list(json.loads(manifest.read_text())).cast_column(column, kind)


def chat_processor(family: str, manifest: Path) -> Any:
    """At the model's real image size, with a vocabulary that is learnt from the conversations."""
    import transformers as hf

    from tests.language import families

    corpus = [turn["content"] for row in json.loads(manifest.read_text()) for turn in row["messages"]]
    chat = families.family(family)[0].chat_template
    if family == "llava":
        images = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
        words = families.tokenizer(corpus=corpus, image_token="<image>")
        return hf.LlavaProcessor(images, words, 14, "default", chat, num_additional_image_tokens=1)
    marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    words = families.tokenizer(marks, "$A", corpus, image_token="<|image_pad|>", video_token="<|video_pad|>")
    return hf.Qwen2VLProcessor(hf.Qwen2VLImageProcessor(), words, hf.Qwen2VLVideoProcessor(), chat)
