"""Our batches beside the processors' own, and through their models."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, OptionError, VisionLanguageDataModule
from datamodules.language.conversations import as_messages
from datamodules.language.encoders import Example, encoder_for
from tests.data import ids, photo, png, write
from tests.language.families import ALL, CHAT, family, llava, model_inputs, template
from tests.training import in_step_order

SIZES = [(40, 30), (20, 64), (48, 48), (70, 20)]
PAIRS = [("what is this?", "a cat"), ("how many cats and how many dogs?", "two"), ("a dog?", "no, a cat and a cat")]
TALKS = [
    ([0], [("<image>\nwhat is this?", "a cat"), ("a cat?", "a cat")]),
    ([], [("yes", "yes")]),
    ([1, 2], [("<image>\nand this: <image>", "two"), ("how many?", "no")]),
    ([3, 0], [("what is <image>", "a dog"), ("and <image>", "a dog")]),
]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write(tmp_path, {f"{n}.png": png(n, size) for n, size in enumerate(SIZES)})


def image(n):
    return photo(n, SIZES[n])


def record(images, pairs):
    turns = [{"from": who, "value": said} for pair in pairs for who, said in zip(("human", "gpt"), pair, strict=True)]
    paths = [f"{n}.png" for n in images]
    return {"conversations": turns, **({"image": paths[0] if len(paths) == 1 else paths} if paths else {})}


def questions():
    return [{"image": f"{n}.png", "question": asked, "answer": said} for n, (asked, said) in enumerate(PAIRS)]


def module(name, rows, **options):
    plain = {"shuffle": False, "num_workers": 0, "cache": False}
    return VisionLanguageDataModule(rows, processor=family(name)[0], **{**plain, **options})


def through_template(processor, messages, images, **options):
    pictures = iter(images)
    filled = [
        {
            **turn,
            "content": [
                {**part, "image": next(pictures)} if part["type"] == "image" else part for part in turn["content"]
            ],
        }
        for turn in messages
    ]
    return processor.apply_chat_template(filled, tokenize=True, return_dict=True, return_tensors="pt", **options)


def labelled_by_prefixes(processor, messages, images):
    """An answer is what the conversation has beyond the prompt for it, but for a last line break."""
    inputs = through_template(processor, messages, images)
    tokens = inputs["input_ids"][0]
    labels = torch.full_like(tokens, -100)
    for at in range(1, len(messages), 2):
        start = through_template(processor, messages[:at], images, add_generation_prompt=True)["input_ids"].shape[1]
        end = through_template(processor, messages[: at + 1], images)["input_ids"].shape[1]
        end -= processor.decode(tokens[end - 1]) == "\n"
        labels[start:end] = tokens[start:end]
    return {**inputs, "labels": labels[None]}


def one_by_hand(name, n):
    processor, (asked, said) = family(name)[0], PAIRS[n]
    if name in CHAT:
        return labelled_by_prefixes(processor, as_messages([{"user": asked, "assistant": said}], 1), [image(n)])
    if name == "paligemma":
        return processor(images=image(n), text=f"<image>{asked}", suffix=said, return_tensors="pt")
    if name == "trocr":
        return processor(images=image(n), text=said, return_tensors="pt")
    inputs = processor(images=image(n), text=asked, return_tensors="pt")
    if name == "instructblip_t5":
        return {**inputs, "labels": torch.tensor([processor.tokenizer(said)["input_ids"]])}
    answer = torch.tensor([processor.tokenizer(f" {said}</s>", add_special_tokens=False)["input_ids"]])
    tokens, labels = (torch.cat([each, answer], 1) for each in (inputs["input_ids"], inputs["input_ids"] * 0 - 100))
    return {**inputs, "input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def mean_loss(model, singles):
    counts = [int((each["labels"] != -100).sum()) for each in singles]
    return sum(model(**each).loss * count for each, count in zip(singles, counts, strict=True)) / sum(counts)


def assert_batch_of(batch, singles):
    for name in singles[0]:
        own = [each[name] for each in singles if name in each]
        if name in ("pixel_values", "image_grid_thw"):
            torch.testing.assert_close(batch[name], torch.cat(own))
        else:
            padding = -100 if name == "labels" else 0
            assert torch.equal(
                batch[name], torch.nn.utils.rnn.pad_sequence([each[0] for each in own], True, padding)
            ), name


@pytest.mark.parametrize("name", ALL)
def test_a_batch_is_the_processors_own_with_the_answers_as_labels(name):
    batch, singles = module(name, questions()).first_batch(), [one_by_hand(name, n) for n in range(3)]
    assert model_inputs(batch).keys() == singles[0].keys()
    assert_batch_of(batch, singles)
    model = family(name)[1]
    torch.testing.assert_close(model(**model_inputs(batch)).loss, mean_loss(model, singles), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", CHAT)
def test_conversations_with_any_number_of_images(name):
    batch = module(name, [record(*each) for each in TALKS]).first_batch()
    talks = zip(batch["messages"], TALKS, strict=True)
    assert_batch_of(
        batch, [labelled_by_prefixes(family(name)[0], turns, list(map(image, own))) for turns, (own, _) in talks]
    )
    assert (batch["input_ids"] == 1).sum(1).tolist() == [int(name != "qwen2_vl")] * 4
    assert "pixel_values" not in module(name, [record(*TALKS[1])]).first_batch()


@pytest.mark.parametrize("name", ALL)
def test_greedy_answers_do_not_depend_on_the_batch_size(name):
    def answers(batch_size):
        found = []
        for batch in module(name, questions(), batch_size=batch_size).predict_dataloader():
            output = family(name)[1].generate(
                **model_inputs(batch), max_new_tokens=4, min_new_tokens=4, do_sample=False
            )
            found += output[:, -4:].tolist()
            assert "two" not in family(name)[0].tokenizer.decode(batch.get("input_ids", torch.tensor([0])).flatten())
        return found

    assert answers(3) == answers(1)


@pytest.mark.parametrize("name", ALL)
def test_a_caption_is_the_answer(name):
    rows = [{"image": "0.png", "caption": ["a cat", "two"]}]
    for prompts in (None, ["what is this?"]):
        data = module(name, rows, prompts=prompts)
        decode = family(name)[0].tokenizer.decode
        said = [decode(row[row != -100], skip_special_tokens=True).strip() for row in data.first_batch()["labels"]]
        assert said == ["a cat", "two"]
        assert "cat" not in decode(data.first_batch("predict").get("input_ids", torch.tensor([0])).flatten())


def test_each_question_keeps_its_own_answer():
    rows = [{"image": "0.png", "questions": ["a?", "b?"], "answers": ["yes", "no"]}]
    decode = family("llava")[0].decode
    assert [decode(row[row != -100]) for row in module("llava", rows).first_batch()["labels"]] == [" yes</s> no</s>"]
    labels = module("llava", rows, prompts="questions").first_batch()["labels"]
    assert [decode(row[row != -100]) for row in labels] == [" yes</s>", " no</s>"]
    labels = module("llava", [{"image": "0.png", "question": "a?", "answers": ["1", "2", "2"]}]).first_batch()["labels"]
    assert decode(labels[labels != -100]) == " 2</s>"


def test_a_template_without_an_end_token_gets_one():
    processor = llava()[0]
    processor.chat_template = template("", "{{ message.role | upper }}: PARTS ", "ASSISTANT:", "<image>\n")
    batch = VisionLanguageDataModule([record(*TALKS[0])], processor=processor).first_batch()
    assert processor.decode(batch["labels"][batch["labels"] != -100]) == " a cat</s> a cat</s>"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(CHAT),
    st.lists(
        st.tuples(
            *[st.lists(st.sampled_from(["yes", "model", "ASSISTANT:", "é猫", "\n", " "]), max_size=5).map("".join)] * 2
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_labels_are_the_answers_whatever_they_say(name, pairs):
    processor, pairs = family(name)[0], [(asked, f"a{said}z") for asked, said in pairs]
    turns = as_messages([{"user": f"<image>{asked}", "assistant": said} for asked, said in pairs], len(pairs))
    labels = encoder_for(processor, {}, None).dialogues([Example([image(0)] * len(pairs), turns)])["labels"]
    form = {"llava": " {}</s>", "gemma3": "{}<end_of_turn>", "qwen2_vl": "{}<|im_end|>"}[name]
    assert processor.decode(labels[labels != -100]) == "".join(form.format(said) for _, said in pairs)


def test_what_cannot_be_worked_out_is_an_error():
    processor = llava()[0]
    for chat, error in ((None, "no chat template"), ("<image>{{ messages | length }}", "answers cannot be found")):
        processor.chat_template = chat
        with pytest.raises((OptionError, DataError), match=error):
            VisionLanguageDataModule(questions(), processor=processor).first_batch()
    with pytest.raises(OptionError, match="both an image processor and a tokenizer"):
        VisionLanguageDataModule(questions(), processor=processor.tokenizer).first_batch()
    with pytest.raises(DataError, match="more than a question and its answer"):
        module("paligemma", [record(*TALKS[0])]).first_batch()
    with pytest.raises(OptionError, match="Training needs answers"):
        module("llava", [{"image": "0.png"}], prompts=["a?"]).first_batch()
    with pytest.raises(OptionError, match="see each other"):
        module("paligemma", questions(), pack=100).first_batch()


def test_a_folder_for_which_transformers_finds_only_the_tokenizer(tmp_path):
    processor, model = family("trocr")
    for each in (processor.tokenizer, processor.image_processor, model.config):
        each.save_pretrained("saved")
    for path in (tmp_path / "saved").glob("*_config.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "processor_class": None}))
    batch = VisionLanguageDataModule(questions(), processor="saved").first_batch()
    assert batch["pixel_values"].shape == (3, 3, 16, 16)


def test_truncation_cuts_text_and_never_an_image():
    rows = [{**record(*each), "id": f"talk {n}"} for n, each in enumerate(TALKS)]
    whole, cut = module("llava", rows[:1]).first_batch(), module("llava", rows[:1], max_length=20).first_batch()
    assert whole["input_ids"].shape[1] > 20
    assert all(torch.equal(cut[name], whole[name][:, :20]) for name in ("input_ids", "labels", "attention_mask"))
    with pytest.raises(DataError, match=r"talk 3: its images end at token \d+, and max_length=20"):
        module("llava", rows, max_length=20).first_batch()
    skipping = module("llava", rows, max_length=20, on_error="skip")
    assert ids(skipping.train_dataloader()) == ["talk 0", "talk 1"]
    assert "nothing of its answer" in skipping.skipped["talk 2"]


@pytest.mark.parametrize("name", CHAT)
def test_a_pack_gives_the_loss_of_its_samples(name):
    rows, model = [record(*each) for each in TALKS], family(name)[1]
    padded, pack = module(name, rows).first_batch(), module(name, rows, pack=400).first_batch()
    is_token, lengths = padded["attention_mask"].bool(), padded["attention_mask"].sum(1)
    assert torch.equal(pack["cu_seq_lens_q"].diff(), lengths + (name == "gemma3"))
    together, apart = model(**model_inputs(pack)), model(**model_inputs(padded))
    torch.testing.assert_close(together.logits[pack["input_ids"] != 0], apart.logits[is_token], rtol=0, atol=1e-3)
    torch.testing.assert_close(together.loss, apart.loss)


def many(count):
    talks = (([n % 4] * (n % 3), [("a cat " * (n * 7 % 11), "yes " * (n % 5 + 1))]) for n in range(count))
    return [{**record(*each), "id": str(n)} for n, each in enumerate(talks)]


@pytest.mark.parametrize("name", CHAT)
def test_packs_are_full_and_within_the_budget(name):
    loader = module(name, many(60), pack=True, max_length=160, shuffle=True).train_dataloader()
    first, second = list(loader), list(loader)
    sizes = [batch["input_ids"].shape[1] for batch in first]
    assert sorted(ids(first), key=int) == [str(n) for n in range(60)]
    assert (max(sizes) <= 160, sum(sizes) / len(sizes) > 135, len(second)) == (True, True, len(first))
    assert {frozenset(batch["id"]) for batch in first} != {frozenset(batch["id"]) for batch in second}


def test_grouping_by_length_spares_padding():
    def padding(**options):
        loader = module("qwen2_vl", many(60), batch_size=4, shuffle=True, **options).train_dataloader()
        return sum(int((batch["attention_mask"] == 0).sum()) for batch in loader)

    assert padding(group_by_length=True) < padding() / 3


@pytest.mark.parametrize("option", [{"pack": 120}, {"group_by_length": True}])
def test_ranks_take_equal_steps_and_resume_on_another_number(option):
    def on(rank, ranks):
        return module("llava", many(41), batch_size=3, shuffle=True, rank=rank, world_size=ranks, **option)

    whole = [[batch["id"] for batch in on(rank, 2).train_dataloader()] for rank in range(2)]
    assert sorted(in_step_order(whole), key=int) == [str(n) for n in range(41)]
    stopped = on(0, 2)
    batches = iter(stopped.train_dataloader())
    next(batches), next(batches)
    for ranks in (2, 3):
        resumed = [on(rank, ranks) for rank in range(ranks)]
        for each in resumed:
            each.load_state_dict(stopped.state_dict())
        rest = in_step_order([[batch["id"] for batch in each.train_dataloader()] for each in resumed])
        unseen = in_step_order([each[2:] for each in whole])
        assert rest == unseen if ranks == 2 else sorted(rest) == sorted(unseen)
