import json

import pytest
import torch

from datamodules import DataError, DataModulesError, OptionError, VisionLanguageDataModule
from tests.data import TO_FLOAT, jpeg, photo, png, write
from tests.language.families import family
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


def learnt(records, **options):
    """The whole text, and what the labels cover, for each record."""
    processor = family("llava")[0]
    batch = VisionLanguageDataModule(records, processor=processor, shuffle=False, **options).first_batch()
    return [
        (processor.decode(ids[mask == 1]).replace("<image>" * 4 + "\n", "@"), processor.decode(labels[labels != -100]))
        for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    ]


def talk(*texts, **last):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [*turns[:1], turns[1] | last, *turns[2:]]


@pytest.mark.parametrize(
    ("record", "text", "answers"),
    [
        ({"question": "what?", "answer": "cat", "caption": "a photo"}, "USER: @what? ASSISTANT: cat</s>", " cat</s>"),
        ({"prompt": "what?", "answer": "cat"}, "USER: @what? ASSISTANT: cat</s>", " cat</s>"),
        ({"question": "how many?", "answer": 2.0}, "USER: @how many? ASSISTANT: 2</s>", " 2</s>"),
        ({"system": "be", "messages": talk("a", "b")}, "SYSTEM: be USER: @a ASSISTANT: b</s>", " b</s>"),
        ({"messages": talk(*"abcd", weight=0)}, "USER: @a ASSISTANT: b</s>USER: c ASSISTANT: d</s>", " d</s>"),
    ],
)
def test_which_text_is_asked_and_which_is_learnt(record, text, answers):
    assert learnt([{"image": "0.png", **record}]) == [(f"<s>{text}", answers)]


def test_some_rows_have_an_image_and_others_a_list():
    images = [{"image": "0.png"}, {"images": ["0.png", "1.png"]}, {}]
    assert [text.count("@") for text, _ in learnt([each | {"messages": talk("a", "b")} for each in images])] == [
        1,
        2,
        0,
    ]


def test_a_prompt_is_not_learnt_unless_that_is_meant():
    records = [{"image": "0.png", "prompt": "what?", "output": "cat"}]
    with pytest.raises(DataError, match="would learn to write that"):
        learnt(records)
    assert learnt(records, columns={"answer": "output"})[0][1] == " cat</s>"
    assert learnt(records, columns={"text": "prompt"})[0][1] == " what?</s>"


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"question": "what?", "answer": " "}, {}, "no answer to learn"),
        ({"caption": "a cat"}, {"prompt_dropout": 0.1}, "would blank"),
        ({"caption": "a cat"}, {"prompts": "Describe it."}, r"prompts=\['Describe it.'\]"),
        ({"messages": talk("<video>what?", "b")}, {}, "a video"),
        ({"messages": talk("a", "<image>")}, {}, "one of its answers"),
        ({"messages": talk([{"type": "image", "index": 1}], "b")}, {}, r"in the order \[1\]"),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused(record, options, message):
    with pytest.raises(DataModulesError, match=message):
        learnt([{"image": "0.png", **record}], **options)


def test_model_inputs_leaves_out_numbers_of_the_datas_own():
    processor, model = family("llava")
    data = VisionLanguageDataModule(
        predict=[{"image": "0.png", "question": "a", "question_id": 7}], processor=processor
    )
    batch = data.first_batch("predict")
    assert len(model.generate(**data.model_inputs(batch), max_new_tokens=1)) == len(batch["question_id"]) == 1
