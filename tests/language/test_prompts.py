import json

import pytest
import torch

from datamodules import OptionError, VisionLanguageDataModule
from tests.data import TO_FLOAT, jpeg, photo, png, write
from tests.tiny import clip_processor, llava_processor

RECORDS = [
    {"image": "0.png", "id": "first", "questions": ["what?", "how many are there?"], "meta": {"k": 1}},
    {"image": "1.png", "id": "second", "questions": ["why"], "meta": {"k": 2}},
]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write(tmp_path, {"0.png": png(0), "1.png": png(1), "a.json": json.dumps(RECORDS)})


def first_batch(**options):
    return next(iter(VisionLanguageDataModule(predict="a.json", **options).predict_dataloader()))


def test_each_image_and_prompt_is_a_row_padded_over_the_batch():
    processor = clip_processor()
    processor.save_pretrained("saved")
    batch = first_batch(processor=processor, prompts="questions")
    expected = processor(images=[photo(0), photo(0), photo(1)], text=batch["text"], padding=True, return_tensors="pt")
    torch.testing.assert_close({name: batch[name] for name in expected}, dict(expected))
    assert (batch["id"], [each["k"] for each in batch["meta"]]) == (["first", "first#1", "second"], [1, 1, 2])
    assert batch["attention_mask"].sum(1).tolist() == [5, 16, 3]
    by_name = first_batch(processor="saved", prompts="questions")
    torch.testing.assert_close(by_name["pixel_values"], batch["pixel_values"], atol=0.05, rtol=0)


def test_shared_prompts_go_through_the_chat_template():
    processor = llava_processor()
    batch = first_batch(processor=processor, prompts=["a", "bc"])
    assert batch["text"] == ["a", "bc", "a", "bc"]
    assert (batch["input_ids"] == processor.image_token_id).sum(1).tolist() == [4] * 4
    assert batch["attention_mask"].sum(1).tolist() == [6, 7, 6, 7]


def test_without_prompts():
    with pytest.raises(OptionError, match="no prompts"):
        first_batch(processor=clip_processor())


def test_captions_pass_through_beside_listed_prompts(tmp_path):
    write(tmp_path, {"0.jpg": jpeg(0), "list.csv": "image,caption\n0.jpg,one\n0.jpg,two\n"})
    module = VisionLanguageDataModule("list.csv", processor=clip_processor(), prompts=["a cat"])
    assert (module.first_batch()["text"], module.first_batch()["source_text"]) == (["a cat"], [["one", "two"]])
    with pytest.raises(OptionError, match="scales the pixels itself"):
        module.with_options(train_transform=TO_FLOAT).first_batch()
