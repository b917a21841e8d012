"""A resumed fit must see exactly what an unbroken one had left, from a checkpoint taken anywhere."""

import shutil
import signal
from collections import Counter
from itertools import islice

import fsspec
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from datamodules import DatasetDataModule, ImageFolderDataModule, ManifestDataModule, ResumeError
from tests.data import class_folders, column, folder, ids, jpeg, pixels, write
from tests.training import Recorder, SaveAfter, fit, trainer

HOOKS = (
    "train_epoch_start train_batch_start train_batch_end validation_batch_end validation_end train_epoch_end".split()
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 17)


def data(root, **options):
    return folder(root, **{"val_split": 3, "eval_batch_size": 2, **options})


class Items(IterableDataset):
    def __iter__(self):
        return ({"id": str(n), "image": torch.rand(3, 2, 2)} for n in range(14))


class SaveEverywhere(lightning.Callback):
    """Saves in every hook, and notes how many batches had been trained on by then."""

    def __init__(self, prefix):
        self.saved = []
        for hook in HOOKS:
            setattr(
                self, f"on_{hook}", lambda trainer, model, *_, hook=hook: self._save(trainer, model, f"{prefix}-{hook}")
            )

    def _save(self, trainer, model, name):
        if not trainer.sanity_checking and not (name.endswith("batch_start") and trainer.accumulate_grad_batches > 1):
            self.saved.append((f"{name}-{len(self.saved)}.ckpt", len(model.seen["train"])))
            trainer.save_checkpoint(self.saved[-1][0])


SETUPS = {
    "epochs": {"max_epochs": 3},
    "steps": {"max_steps": 11},
    "epochs and steps": {"max_epochs": 3, "max_steps": 100},
    "no validation": {"max_steps": 11, "limit_val_batches": 0},
    "validation within epochs": {"max_epochs": 3, "val_check_interval": 2, "num_sanity_val_steps": 1},
    "limited": {"max_epochs": 3, "limit_train_batches": 3},
    "reloaded": {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
}


def check_all_resumes(run):
    saver = SaveEverywhere("first")
    whole = run(None, [saver])
    for number, (path, trained) in enumerate(saver.saved):
        again = SaveEverywhere(f"second{number}") if number % 5 == 2 else None
        resumed = run(path, [again] if again else [])
        assert resumed.seen["train"] == whole.seen["train"][trained:], path
        assert torch.equal(resumed.weight, whole.weight), path
        for second_path, more in again.saved[:8:2] if again else ():
            assert run(second_path, []).seen["train"] == whole.seen["train"][trained + more :], second_path


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_from_every_hook_and_chained(root, setup):
    check_all_resumes(lambda path, callbacks: fit(data(root, num_workers=0), path, callbacks=callbacks, **setup))


class TakesSeveral(Recorder):
    def training_step(self, batch):
        given = [each for each in batch.values() if each is not None]
        joined = {key: torch.cat([each[key] for each in given]) for key in ("image", "label")}
        return super().training_step({**joined, "id": [id for each in given for id in each["id"]]})


@pytest.mark.parametrize(("mode", "estimates"), [("max_size_cycle", False), ("max_size", True), ("min_size", False)])
def test_several_training_loaders(root, mode, estimates):
    def run(path, callbacks, **options):
        loaders = {size: data(root, subset=size, num_workers=0).train_dataloader() for size in (5, 14, 10)}
        options = {"max_epochs": 2, "callbacks": callbacks, **options}
        return fit(CombinedLoader(loaders, mode), path, TakesSeveral(estimates), **options)

    check_all_resumes(run)
    sizes = {"max_size_cycle": [12, 9, 10, 7], "max_size": [12, 9, 6, 2], "min_size": [12, 9]}
    assert list(map(len, run(None, []).seen["train"])) == 2 * sizes[mode]


def test_two_loaders_of_one_module_and_one_within_a_wrapper(root):
    def run(path, callbacks):
        module = data(root, num_workers=0)
        loaders = {"a": module.train_dataloader(), "b": module.train_dataloader()}
        return fit(loaders, path, TakesSeveral(), max_epochs=2, callbacks=callbacks)

    class EveryOther:
        def __len__(self):
            return 2

        def __iter__(self):
            return islice(data(root).train_dataloader(), 1, None, 2)

    check_all_resumes(run)
    loaders = {"a": data(root, subset=8).train_dataloader(), "b": EveryOther()}
    assert list(map(len, fit(loaders, model=TakesSeveral(), max_epochs=1).seen["train"])) == [8, 6]


def test_validating_on_the_training_loader_does_not_move_it(root):
    class Both(ImageFolderDataModule):
        def val_dataloader(self):
            return self.train_dataloader()

    def run(path, callbacks):
        module = Both(root, image_size=16, batch_size=4, val_split=3, as_tuple=None, num_workers=0)
        return fit(module, path, callbacks=callbacks, max_epochs=2, val_check_interval=2, num_sanity_val_steps=1)

    assert run(None, []).seen["train"] == fit(data(root), max_epochs=2).seen["train"]
    check_all_resumes(run)


def test_a_step_that_fetches_two_batches(root):
    class TakesTwo(Recorder):
        def training_step(self, dataloader_iter):
            return sum(Recorder.training_step(self, next(dataloader_iter)[0]) for _ in range(2))

    whole = fit(data(root), model=TakesTwo(), max_epochs=2, callbacks=[SaveAfter(1, "saved.ckpt")])
    assert fit(data(root), "saved.ckpt", TakesTwo(), max_epochs=2).seen["train"] == whole.seen["train"][2:]


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("given", ["module", "loaders", "stream"])
def test_however_the_data_is_given(root, given, estimates):
    def run(path, callbacks):
        model, options = Recorder(estimates), {"max_epochs": 2, "max_steps": 99, "callbacks": callbacks}
        module = (
            DatasetDataModule(Items(), batch_size=4, shuffle_buffer=5, num_workers=0)
            if given == "stream"
            else data(root)
        )
        arguments = (module.train_dataloader(), module.val_dataloader()) if given == "loaders" else (module,)
        trainer(**options).fit(model, *arguments, ckpt_path=path)
        return model

    check_all_resumes(run)


class Fails(Recorder):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def training_step(self, batch):
        if self.global_step == self.step:
            raise ZeroDivisionError
        return super().training_step(batch)


@pytest.mark.parametrize("steps", [(0, 1), (2, 3), (3, 4), (4, 7)])
def test_from_an_exception_twice(root, steps):
    seen, path = [], None
    for step in steps:
        model, saver = Fails(step), lightning.pytorch.callbacks.OnExceptionCheckpoint(".", f"failed{step}")
        with pytest.raises(ZeroDivisionError):
            fit(data(root), path, model, max_epochs=3, callbacks=[saver], enable_checkpointing=True)
        seen, path = seen + model.samples(), saver.ckpt_path
    assert seen + fit(data(root), path, max_epochs=3).samples() == fit(data(root), max_epochs=3).samples()


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize(("stop", "epochs"), [(2, 2), (4, 2), (6, 3)])
def test_from_a_run_that_was_stopped_early(root, stop, epochs, estimates):
    first, stopped = Recorder(), trainer(max_steps=stop)
    stopped.fit(first, data(root))
    stopped.save_checkpoint("stopped.ckpt")
    rest = fit(data(root), "stopped.ckpt", Recorder(estimates), max_epochs=epochs)
    assert first.samples() + rest.samples() == fit(data(root), max_epochs=epochs).samples()


@pytest.mark.parametrize("step", [1, 3, 4, 6])
@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 3, "num_workers": 0}, {"batch_size": 9}])
def test_with_another_batch_size(root, step, options):
    whole = fit(data(root), max_epochs=3, callbacks=[SaveAfter(step, "saved.ckpt")])
    resumed = fit(data(root, **options), "saved.ckpt", max_epochs=3)
    assert resumed.samples() == [sample for batch in whole.seen["train"][step:] for sample in batch]
    assert len(resumed.ids("val")) == 3 * (3 - step // 4)


def test_with_gradient_accumulation(root):
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(data(root), callbacks=[saver], enable_checkpointing=True, **options)
    for step in range(1, 6):
        assert torch.equal(fit(data(root), f"step={step}.ckpt", **options).weight, whole.weight)


def test_by_hand_without_reading_what_is_skipped(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "staged copy")
    module, unbroken = data(root, seed=5), data(root, seed=5).train_dataloader()
    expected = pixels(unbroken) + pixels(unbroken)
    batches = iter(module.train_dataloader())
    seen = pixels([next(batches), next(batches)])
    for id, _ in seen:
        (copy / id).write_bytes(b"not to be read")
    resumed = data(copy)
    resumed.load_state_dict(module.state_dict())
    assert seen + pixels(resumed.train_dataloader()) == expected[:14]
    following = data(root)
    following.load_state_dict(resumed.state_dict())
    assert pixels(following.train_dataloader()) == expected[14:]


@pytest.fixture
def changing(tmp_path):
    root = class_folders(tmp_path / "data", 12)
    fit(folder(root), max_epochs=1, callbacks=[SaveAfter(1, "saved.ckpt")])
    return root


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda root: write(root, {"a/new.jpg": jpeg(0)}), {}, "train had 12 samples and now has 13"),
        (lambda root: (root / "a/000.jpg").rename(root / "a/other.jpg"), {}, "other samples"),
        (lambda root: write(root, {"d/new.jpg": jpeg(0)}), {}, "other classes.*'d'"),
        (lambda root: None, {"val_split": 3}, "val had 0 samples"),
        (lambda root: None, {"shuffle": False}, "shuffle"),
    ],
)
def test_a_change_stops_the_fit_and_is_named(changing, change, options, message):
    change(changing)
    with pytest.raises(ResumeError, match=message):
        fit(folder(changing, **options), "saved.ckpt", max_epochs=1)


def test_grown_data_may_restart_the_epoch(changing):
    class_folders(changing, 9, start=12)
    resumed = fit(folder(changing, on_data_change="restart_epoch"), "saved.ckpt", max_epochs=1)
    assert sorted(resumed.ids()) == sorted(ids(folder(changing).train_dataloader()))


def test_other_data_is_evaluated_under_the_checkpoints_classes(changing, tmp_path):
    other = write(tmp_path / "other", {"train/c/0.jpg": jpeg(0), "val/c/1.jpg": jpeg(1), "list.csv": "val/c/1.jpg,c"})
    listed = ManifestDataModule(val=other / "list.csv", image_size=16)
    for module in (folder(other, val_split=None), listed):
        trainer().validate(Recorder(), module, "saved.ckpt")
        assert (module.classes, column(module, "label", "val")) == (["a", "b", "c"], [2])


class Outer:
    class Nested:
        pass


def test_the_classes_are_found_in_any_checkpoint(changing, tmp_path):
    other = write(tmp_path / "other", {"c.jpg": jpeg(1), "list.csv": "c.jpg,c"})
    module, saved = ManifestDataModule(val=other / "list.csv", image_size=16), torch.load("saved.ckpt")
    with fsspec.open("memory://objects.ckpt", "wb") as file:
        torch.save(
            {**saved, "notes": [tmp_path, np.arange(3), Counter("ab"), Outer.Nested(), {signal.SIGINT: Recorder}]}, file
        )
    trainer().validate(Recorder(), module, "memory://objects.ckpt", weights_only=False)
    assert module.classes == ["a", "b", "c"]

    saved["ImageFolderDataModule"]["classes"].reverse()
    torch.save(saved, "second.ckpt")
    trainer().validate(Recorder(), module, "second.ckpt")
    assert column(module, "label", "val") == [0]
    with pytest.raises(ResumeError, match="the module instead of its loader"):
        trainer().validate(Recorder(), module.val_dataloader(), "saved.ckpt")


def test_validating_a_checkpoint_does_not_move_a_later_fit(changing):
    module = folder(changing, val_split=3, allow_trained_samples=True)
    trainer().validate(Recorder(), module, "saved.ckpt")
    assert len(fit(module, max_epochs=1).ids()) == 9


def test_a_checkpoint_from_a_stock_loader_loads_as_usual(root):
    stock = trainer(max_epochs=1)
    stock.fit(Recorder(), DataLoader([{"id": "x", "image": torch.ones(3, 2, 2)}]))
    stock.save_checkpoint("stock.ckpt")
    assert len(fit(data(root), "stock.ckpt", max_epochs=2).ids()) == 14


def test_a_look_at_the_start_of_a_resumed_fit_changes_nothing(root):
    class Looks(Recorder):
        def on_train_start(self):
            next(iter(self.trainer.datamodule.train_dataloader()))

    whole = fit(data(root), max_epochs=2, callbacks=[SaveAfter(6, "saved.ckpt")])
    assert fit(data(root), "saved.ckpt", Looks(), max_epochs=2).seen["train"] == whole.seen["train"][6:]


@pytest.mark.parametrize("stop", [4, 6])
def test_a_second_fit_of_one_trainer_goes_on_from_where_it_stopped(root, stop):
    module, model, same = data(root), Recorder(), trainer(max_steps=stop)
    same.fit(model, module)
    same.fit_loop.epoch_loop.max_steps = 11
    same.fit(model, module)
    assert model.samples() == fit(data(root), max_steps=11).samples()
