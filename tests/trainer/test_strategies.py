"""Resume and ranks under wrappers, tuners, Fabric, and strategies that restore late or share a rank."""

import csv
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import random_split

from datamodules import DatasetDataModule, ImageFolderDataModule, ManifestDataModule, PredictionWriter, ResumeError
from datamodules.collate import Pad
from tests.data import class_folders, folder, ids, jpeg, pixels, write
from tests.trainer.test_resume import Fails, Items, check_all_resumes
from tests.training import Recorder, SaveAfter, fit, on_ranks, succeeded, trainer


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 17)


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("given", ["module", "loader"])
def test_a_run_that_was_stopped_in_its_last_epoch(root, given, estimates):
    def data():
        return folder(root) if given == "module" else folder(root).train_dataloader()

    first, stopped = Recorder(estimates), trainer(max_epochs=2, max_steps=7)
    stopped.fit(first, data())
    stopped.save_checkpoint("stopped.ckpt")
    rest = fit(data(), "stopped.ckpt", Recorder(estimates), max_epochs=2)
    assert first.samples() + rest.samples() == fit(data(), max_epochs=2).samples()


class ReadsAll:
    """Takes the whole epoch on another thread before it gives the first batch."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            return iter(pool.submit(list, self.loader).result())


class Cycles:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        while True:
            yield from self.loader


class EveryOther(ReadsAll):
    def __len__(self):
        return len(self.loader) // 2

    def __iter__(self):
        return islice(self.loader, 1, None, 2)


def wrapped(root, wrapper, **options):
    class Wrapped(ImageFolderDataModule):
        def train_dataloader(self):
            return wrapper(super().train_dataloader())

    return Wrapped(root, image_size=16, batch_size=4, val_split=0, as_tuple=None, num_workers=0, **options)


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize(("wrapper", "length"), [(ReadsAll, {"max_epochs": 2}), (Cycles, {"max_steps": 10})])
def test_behind_a_wrapper(root, wrapper, length):
    assert fit(wrapped(root, wrapper), **length).samples() == fit(folder(root), max_epochs=2).samples()
    check_all_resumes(lambda path, callbacks: fit(wrapped(root, wrapper), path, callbacks=callbacks, **length))


@pytest.mark.filterwarnings("ignore:You're resuming")
def test_a_wrapper_that_regroups_cannot_resume_in_mid_epoch(root):
    whole = fit(wrapped(root, EveryOther), max_epochs=2, callbacks=[SaveAfter(1, "in.ckpt"), SaveAfter(2, "end.ckpt")])
    assert fit(wrapped(root, EveryOther), "end.ckpt", max_epochs=2).seen["train"] == whole.seen["train"][2:]
    with pytest.raises(ResumeError, match=r"wrapper.*restart_epoch"):
        fit(wrapped(root, EveryOther), "in.ckpt", max_epochs=2)
    again = fit(wrapped(root, EveryOther, on_data_change="restart_epoch"), "in.ckpt", max_epochs=2)
    assert again.samples() == whole.samples()


def test_by_hand_a_thread_that_reads_ahead_spoils_the_place(root):
    module, resumed = folder(root), folder(root)
    batches = iter(module.train_dataloader())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, batches).result()
    resumed.load_state_dict(module.state_dict())
    with pytest.raises(ResumeError, match="another thread"):
        ids(resumed.train_dataloader())


def test_fabric_loads_into_the_module_itself(root):
    fabric, module, resumed = lightning.Fabric(accelerator="cpu"), *(folder(root, collate_fn=Pad()) for _ in range(2))
    batches = iter(module.train_dataloader())
    next(batches)
    fabric.save("fabric.ckpt", {"data": module})
    state, loader = {"data": resumed}, resumed.train_dataloader()
    fabric.load("fabric.ckpt", state)
    assert state["data"] is resumed
    assert pixels(loader) == pixels(batches)
    resumed.batch_size = 2
    assert len(resumed.train_dataloader()) == 9


class FindsAgain(LearningRateFinder):
    def on_fit_start(self, *arguments):
        pass

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            seen = list(model.seen["train"])
            self.lr_find(trainer, model)
            model.seen["train"] = seen


def test_a_learning_rate_finder_within_a_fit(root):
    finder = FindsAgain(num_training_steps=7, update_attr=False, early_stop_threshold=None)
    assert fit(folder(root), max_epochs=3, callbacks=[finder]).samples() == fit(folder(root), max_epochs=3).samples()


class RestoresLate(SingleDeviceStrategy):
    """As FSDP, DeepSpeed and ModelParallel do."""

    restore_checkpoint_after_setup = True


def test_a_stream_under_a_strategy_that_restores_late():
    def run(path, callbacks):
        module = DatasetDataModule(Items(), batch_size=4, shuffle_buffer=5, num_workers=0)
        return fit(
            module, path, Recorder(True), strategy=RestoresLate(), callbacks=callbacks, max_epochs=2, max_steps=99
        )

    whole = run(None, [SaveAfter(6, "saved.ckpt")])
    assert run("saved.ckpt", []).seen["train"] == whole.seen["train"][6:]


class NotesLabels(Recorder):
    def _scores(self, stage, batch):
        self.seen["labels"] += [(id[0], int(label)) for id, label in zip(batch["id"], batch["label"], strict=True)]
        return super()._scores(stage, batch)


def test_train_and_val_share_the_class_map_of_a_late_restore(root):
    fit(folder(root, val_split=3, classes=["c", "a", "b"]), max_epochs=1, callbacks=[SaveAfter(1, "saved.ckpt")])
    module = folder(root, val_split=3, on_data_change="restart_epoch")
    model = fit(module, "saved.ckpt", NotesLabels(True), strategy=RestoresLate(), max_epochs=1)
    assert set(model.seen["labels"]) == {("c", 0), ("a", 1), ("b", 2)}


def test_deepspeed_finds_the_batch_size(root):
    assert folder(root).train_dataloader().batch_sampler.batch_size == 4


class TensorParallel(DDPStrategy):
    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def _as_one_data_rank(root, output):
    module = folder(root, seed=int(os.environ["RANK"]))
    model = fit(module, max_epochs=1, strategy=TensorParallel())
    trainer(strategy=TensorParallel(), callbacks=[PredictionWriter(output)]).predict(model, module)
    return model.samples()


def test_processes_that_share_a_rank_get_one_batch_and_write_it_once(root, tmp_path):
    first, second = succeeded(on_ranks(2, _as_one_data_rank, root, tmp_path / "out.csv"))
    assert first == second == fit(folder(root, seed=0), max_epochs=1).samples()
    with open(tmp_path / "out.csv") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ids(folder(root).predict_dataloader())


def _one_rank_first(root):
    dist.init_process_group("gloo")
    module = folder(root, val_split=3, seed=dist.get_rank())
    if dist.get_rank():
        dist.barrier()
    module.setup()
    facts = module.num_classes, module.classes, len(module.train_dataset), len(module.first_batch()["id"])
    if not dist.get_rank():
        dist.barrier()
    return facts, ids(module.train_dataloader())


def test_setup_waits_for_no_other_rank(root):
    (facts, first), (_, second) = succeeded(on_ranks(2, _one_rank_first, root))
    assert (facts, len({*first, *second})) == ((3, ["a", "b", "c"], 14, 4), 14)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_a_worker_does_not_run_the_programs_signal_handlers(root, tmp_path, number):
    before = signal.signal(number, lambda *_: (tmp_path / "handled").touch())
    try:
        others = multiprocessing.active_children()
        loader = folder(root, num_workers=1, sample_transform=dict).train_dataloader()
        ids(loader)
        (worker,) = set(multiprocessing.active_children()) - set(others)
        os.kill(worker.pid, number)
        assert len(ids(loader)) == 17
    finally:
        signal.signal(number, before)
    assert not (tmp_path / "handled").exists()


class TestScoringACheckpoint:
    @pytest.fixture
    def trained(self, tmp_path):
        root = class_folders(tmp_path / "data", 30)
        fitted = trainer(max_epochs=1)
        fitted.fit(Recorder(), folder(root, val_split=6, test_split=6))
        fitted.save_checkpoint("saved.ckpt")
        fitted.save_checkpoint("weights.ckpt", weights_only=True)
        return root

    @pytest.mark.parametrize("path", ["saved.ckpt", "weights.ckpt"])
    def test_under_another_split_with_a_file_added(self, trained, path):
        write(trained, {"a/new.jpg": jpeg(99)})
        module = folder(trained, val_split=6, test_split=6, split_seed=5)
        write(trained, {"list.csv": "".join(f"{id},{id[0]}\n" for id in ids(module.train_dataloader()))})
        listed = ManifestDataModule(test=trained / "list.csv", image_size=16)
        for data in (module, module.with_options().test_dataloader(), listed):
            with pytest.raises(ResumeError, match="allow_trained_samples=True"):
                trainer().test(Recorder(), data, path)
        trainer().predict(Recorder(), module, ckpt_path=path)
        assert trainer().test(Recorder(), module.with_options(allow_trained_samples=True), path)

    def test_on_its_own_split_or_part_of_it(self, trained):
        for count in (6, 3):
            assert trainer().validate(Recorder(), folder(trained, val_split=count, test_split=6), "saved.ckpt")

    def test_on_other_images_of_the_same_names(self, trained, tmp_path):
        other = write(tmp_path / "other", {f"{'abc'[n % 3]}/{n:03}.jpg": jpeg(50 + n) for n in range(30)})
        assert trainer().validate(Recorder(), folder(other, val_split=15), "saved.ckpt")

    def test_by_hand(self, trained):
        module = folder(trained, val_split=15)
        module.load_state_dict(torch.load("saved.ckpt")["ImageFolderDataModule"])
        with pytest.raises(ResumeError, match="trained on"):
            module.val_dataloader()

    def test_a_large_set_is_judged_by_a_sample(self):
        tensors = torch.arange(50_000.0).view(-1, 1), torch.arange(50_000) % 2
        state = DatasetDataModule(tensors).state_dict()
        assert len(state["trained"]) < 70_000
        module = DatasetDataModule(tensors, split_seed=1)
        module.load_state_dict(state)
        with pytest.raises(ResumeError, match="trained on"):
            module.val_dataloader()

    def test_a_random_split_that_is_drawn_anew(self):
        def halves(seed):
            dataset = [torch.ones(1)] * 40
            return DatasetDataModule(*random_split(dataset, [30, 10], torch.Generator().manual_seed(seed)))

        same, other = halves(0), halves(1)
        for module in (same, other):
            module.load_state_dict(halves(0).state_dict())
        assert len(same.val_dataloader()) == 1
        with pytest.raises(ResumeError, match="trained on"):
            other.val_dataloader()


class TestLooksAndInterruptions:
    @pytest.fixture(scope="class")
    def whole(self, root):
        return fit(folder(root), max_epochs=3).samples()

    def test_a_look_between_two_fits(self, root, whole):
        module, model, same = folder(root), Recorder(), trainer(max_epochs=1)
        same.fit(model, module)
        next(iter(module.train_dataloader()))
        same.save_checkpoint("saved.ckpt")
        same.fit_loop.max_epochs = 3
        same.fit(model, module)
        assert model.samples() == whole
        assert fit(folder(root), "saved.ckpt", max_epochs=3).samples() == whole[17:]

    def test_the_same_trainer_after_an_exception(self, root, whole):
        module, model, same = folder(root), Fails(7), trainer(max_epochs=3)
        with pytest.raises(ZeroDivisionError):
            same.fit(model, module)
        model.step = None
        same.fit(model, module)
        assert model.samples() == whole

    def test_another_trainer_within_a_hook(self, root, whole):
        class Predicts(lightning.Callback):
            def on_train_batch_end(self, outer, *_):
                if outer.global_step == 2:
                    trainer().predict(Recorder(), outer.datamodule)

        assert fit(folder(root), max_epochs=3, callbacks=[Predicts(), SaveAfter(4, "saved.ckpt")]).samples() == whole
        assert fit(folder(root), "saved.ckpt", max_epochs=3).samples() == whole[16:]

    def test_a_pass_at_another_batch_size_before_training(self, root, whole):
        class Counts(Recorder):
            def on_fit_start(self):
                self.trainer.datamodule.batch_size = 9
                ids(self.trainer.datamodule.train_dataloader())
                self.trainer.datamodule.batch_size = 4

        fit(folder(root), model=Counts(), max_epochs=1, callbacks=[SaveAfter(1, "saved.ckpt")])
        assert fit(folder(root), "saved.ckpt", max_epochs=3).samples() == whole[4:]

    def test_a_fresh_fit_after_a_resume_that_had_nothing_left(self, root, whole):
        fit(folder(root), max_steps=2, callbacks=[SaveAfter(2, "saved.ckpt")])
        fit(module := folder(root), "saved.ckpt", max_steps=2)
        assert fit(module, max_epochs=1).samples() == whole[:17]

    def test_the_tuner_with_a_loader_alone(self, root, whole):
        model, same, loader = Recorder(), trainer(max_epochs=3), folder(root).train_dataloader()
        model.lr = 0.1
        Tuner(same).lr_find(model, loader, num_training=7, update_attr=False)
        model.seen.clear()
        same.fit(model, loader)
        assert model.samples() == whole

    @pytest.mark.filterwarnings("ignore:You're resuming")
    def test_a_wrapped_loader_without_its_module(self, root, whole):
        fit(ReadsAll(folder(root).train_dataloader()), max_epochs=3, callbacks=[SaveAfter(7, "saved.ckpt")])
        assert fit(ReadsAll(folder(root).train_dataloader()), "saved.ckpt", max_epochs=3).samples() == whole[25:]


class MeasuresAlone(Recorder):
    def on_train_epoch_end(self):
        self.trainer.datamodule.seed = 5
        if self.global_rank == 0:
            len(self.trainer.train_dataloader)


def _with_seeds_of_their_own(root):
    wrapped = fit(ReadsAll(folder(root, seed=int(os.environ["RANK"])).train_dataloader()), max_epochs=1)
    return wrapped.ids(), len(fit(folder(root), model=MeasuresAlone(), max_epochs=2).seen["train"])


def test_ranks_agree_behind_a_wrapper_and_not_within_a_hook(root):
    (first, steps), (second, _) = succeeded(on_ranks(2, _with_seeds_of_their_own, root))
    assert (len({*first, *second}), steps) == (17, 4)
