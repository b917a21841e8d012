"""Hugging Face's Trainer, on real ranks."""

import pytest
import torch
import transformers as hf

import datamodules as dms
from datamodules.integrations.transformers import Trainer
from tests.data import class_folders, png, write
from tests.language.families import llava
from tests.training import on_ranks, succeeded

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}


def talks(count, start=0):
    said = ((f"{n} {'a cat ' * (n % 4)}", "yes " * (n % 3) + str(n)) for n in range(start, start + count))
    return [{"image": f"{n % 3}.png", "question": asked, "answer": answer} for n, (asked, answer) in enumerate(said)]


def trainer_for(folder, metrics=None, **options):
    torch.manual_seed(0)
    processor, model = llava()
    data = dms.VisionLanguageDataModule(talks(21), talks(7, 50), processor=processor, num_workers=0, **options)
    arguments = hf.TrainingArguments(
        folder, num_train_epochs=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=1, **QUIET
    )
    seen = []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True)
    return Trainer(model, arguments, data=data, compute_metrics=metrics), seen


def _weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()]).numpy()


def _train_and_resume(options):
    whole, seen = trainer_for("whole", **options)
    whole.train()
    steps, per_epoch = whole.state.global_step, len(seen) // 3
    resumed = []
    for step in (steps // 3 + 1, 2 * steps // 3):  # in the second epoch, and at its end
        again, later = trainer_for("again", **options)
        again.train(f"whole/checkpoint-{step}")
        resumed.append(
            (later == seen[-len(later) :], len(seen) - len(later), (_weights(again) == _weights(whole)).all())
        )
    assert resumed == [(True, per_epoch + 2, True), (True, 2 * per_epoch, True)], resumed
    return seen[:per_epoch] != seen[per_epoch : 2 * per_epoch]


def _evaluate(batch_size):
    def count(prediction):
        return {"rows": len(prediction.label_ids), "labels": int((prediction.label_ids != -100).sum())}

    trainer = trainer_for("run", count, eval_batch_size=batch_size)[0]
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    metrics = trainer.evaluate()
    return metrics["eval_rows"], metrics["eval_labels"], metrics["eval_loss"]


def _all(options):
    return _train_and_resume(options), _evaluate(2)


@pytest.mark.parametrize("options", [{}, {"pack": 90}])
def test_it_trains_resumes_and_evaluates_each_row_once_on_two_ranks(tmp_path, options):
    write(tmp_path, {f"{n}.png": png(n) for n in range(3)})
    alone = _evaluate(7)
    assert alone[0] == 7
    for trained, evaluated in succeeded(on_ranks(2, _all, options)):
        assert (trained, evaluated) == (True, pytest.approx(alone))


def test_a_classifier_and_what_a_resume_refuses(tmp_path):
    def trainer(batch_size):
        model = hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
        )
        data = dms.ImageFolderDataModule(
            class_folders(tmp_path / "in"), image_size=16, batch_size=batch_size, val_split=5
        )
        return Trainer(model, hf.TrainingArguments("run", max_steps=2, **QUIET), data=data)

    assert trainer(4).train().global_step == 2
    assert trainer(4).predict("val").predictions.shape == (5, 3)
    with pytest.raises(dms.ResumeError, match="ignore_data_skip"):
        trainer(5).train(resume_from_checkpoint=True)
