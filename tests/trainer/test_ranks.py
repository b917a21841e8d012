"""Real processes over gloo, with counts that the number of ranks does not divide."""

import csv
import os
import signal
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from datamodules import DataError, DatasetDataModule, OptionError, PredictionWriter
from tests.data import class_folders, folder, ids, pixels, write
from tests.training import Recorder, SaveAfter, fit, in_step_order, on_ranks, succeeded, trainer


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 55)


def data(root, **options):
    return folder(root, **{"val_split": 7, "test_split": 13, **options})


def _every_stage(root, options):
    module, model = data(root, **options), Recorder()
    (result,) = trainer().test(model, module, verbose=False)
    trainer(callbacks=[PredictionWriter("predictions.csv")]).predict(model, module)
    fit(module, model=model, max_epochs=2)
    return dict(model.seen), result["accuracy"]


@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (3, {}), (3, {"eval_batch_size": 1}), (2, {"batch_size": 17})])
def test_each_sample_comes_once_and_metrics_match_one_rank(root, ranks, options):
    outcomes = succeeded(on_ranks(ranks, _every_stage, root, options))
    with open("predictions.csv") as file:
        predictions = list(csv.DictReader(file))
    alone, accuracy = _every_stage(root, {})
    for stage, count in {"train": 2 * 35, "val": 2 * 7, "test": 13, "predict": 13}.items():
        together = in_step_order([seen[stage] for seen, _ in outcomes])
        assert together == in_step_order([alone[stage]])
        assert len(together) == count
    assert [each for _, each in outcomes] == [accuracy] * ranks
    with open("predictions.csv") as file:
        assert predictions == list(csv.DictReader(file))
    assert [row["id"] for row in predictions] == ids(data(root).test_dataloader())


def _fit(root, path, kill_after=None, options=None):
    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [SaveAfter(kill_after, "killed.ckpt", kill)] if kill_after else []
    model = fit(data(root, **options or {}), path, max_epochs=3, callbacks=callbacks)
    return model.seen["train"], model.weight.tolist()


def test_a_killed_run_resumes_to_equal_weights_and_on_other_ranks(root):
    whole = succeeded(on_ranks(2, _fit, root, None))
    assert on_ranks(2, _fit, root, None, 7) == [-signal.SIGKILL] * 2
    resumed = succeeded(on_ranks(2, _fit, root, "killed.ckpt"))
    assert resumed == [(batches[7:], weights) for batches, weights in whole]
    unseen = in_step_order([batches[7:] for batches, _ in whole])
    assert in_step_order([batches for batches, _ in succeeded(on_ranks(3, _fit, root, "killed.ckpt"))]) == unseen
    assert in_step_order([_fit(root, "killed.ckpt")[0]]) == unseen


def test_too_few_samples_give_one_error_on_all_ranks(root):
    for outcome in on_ranks(3, _fit, root, None, None, {"val_split": 2}):
        assert isinstance(outcome, OptionError)
        assert "2 samples cannot be shared among 3 ranks" in str(outcome)


def _with_a_seed_for_each_rank(root):
    lightning.seed_everything(40 + int(os.environ["RANK"]))
    return fit(data(root), max_epochs=1).seen["train"]


def test_rank_zeros_seed_counts(root):
    assert (
        in_step_order(succeeded(on_ranks(2, _with_a_seed_for_each_rank, root)))
        == fit(data(root, seed=40), max_epochs=1).samples()
    )


def _with_a_copy_for_each_rank(roots):
    fit(data(roots[int(os.environ["RANK"])]), max_epochs=1)


def test_ranks_with_different_data_stop(root, tmp_path):
    for outcome in on_ranks(2, _with_a_copy_for_each_rank, [root, class_folders(tmp_path, 54)]):
        assert isinstance(outcome, DataError)
        assert "Rank 1 has other data" in str(outcome)


def _under_fabric(root):
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    return [pixels([batch]) for batch in data(root).train_dataloader()]


def _with_bare_loaders(root):
    module, model = data(root), Recorder()
    trainer(max_epochs=1).fit(model, module.train_dataloader(), module.val_dataloader())
    return model.seen["train"]


def test_fabric_and_bare_loaders_split_too(root):
    assert in_step_order(succeeded(on_ranks(2, _under_fabric, root))) == pixels(data(root).train_dataloader())
    assert in_step_order(succeeded(on_ranks(2, _with_bare_loaders, root))) == fit(data(root), max_epochs=1).samples()


class WritesIds(Recorder):
    def on_train_end(self):
        torch.save(self.seen["train"], f"rank{self.global_rank}.pt")


def test_ddp_spawn(root):
    module = data(root)
    assert module.num_classes == 3  # so it is set up before it is pickled
    fit(module, model=WritesIds(), max_epochs=1, strategy="ddp_spawn", devices=2)
    assert in_step_order([torch.load(f"rank{rank}.pt") for rank in range(2)]) == fit(data(root), max_epochs=1).samples()


class Stream(IterableDataset):
    """Splits itself among workers, as torch's documentation advises, and among ranks if asked to."""

    def __init__(self, count, by_rank=False):
        self.count, self.by_rank = count, by_rank

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        numbers = range(self.count)[worker.id :: worker.num_workers] if worker else range(self.count)
        for number in numbers[int(os.environ["RANK"]) :: 2] if self.by_rank else numbers:
            yield {"id": str(number), "image": torch.rand(3, 2, 2)}


def _fit_streams(by_rank=False):
    return dict(
        fit(DatasetDataModule(Stream(37, by_rank), Stream(13), batch_size=4, shuffle_buffer=8), max_epochs=2).seen
    )


def test_a_stream_is_shared_with_no_duplicate_and_no_hang():
    ranks, alone = succeeded(on_ranks(3, _fit_streams)), _fit_streams()
    for stage in ("train", "val"):
        assert in_step_order([each[stage] for each in ranks]) == in_step_order([alone[stage]])
    order = [int(id) for id, _ in in_step_order([alone["train"]])]
    assert sorted(order[:37]) == sorted(order[37:]) == list(range(37))
    assert order[:37] != order[37:]


def test_a_stream_that_splits_itself_by_rank_is_refused():
    assert all("differs between ranks" in str(outcome) for outcome in on_ranks(2, _fit_streams, True))


@pytest.fixture
def damaged(tmp_path):
    root = class_folders(tmp_path / "train", 20).parent
    class_folders(root / "val", 9, "a")
    return write(root, dict.fromkeys(["train/a/000.jpg", "train/b/004.jpg", "val/a/001.jpg", "val/a/008.jpg"], b"bad"))


def _fit_damaged(root, options):
    return dict(fit(folder(root, val_split=None, **options), max_epochs=1).seen)


@pytest.mark.parametrize("size", [1, 2])
def test_skipping_keeps_ranks_in_step_with_no_empty_batch(damaged, size):
    ranks = succeeded(on_ranks(2, _fit_damaged, damaged, {"on_error": "skip", "eval_batch_size": size}))
    assert len(in_step_order([each["train"] for each in ranks])) == 20
    assert sorted(int(id[-7:-4]) for id, _ in in_step_order([each["val"] for each in ranks])) == [0, 2, 3, 4, 5, 6, 7]
    assert all(batch for each in ranks for batch in each["val"])


def _collate_unless(bad, samples):
    if any(sample["id"] == bad for sample in samples):
        raise ValueError("cannot be batched")
    return torch.utils.data.default_collate(samples)


def _sizes_with_a_failing_collate(root, bad):
    dist.init_process_group("gloo")
    return [
        len(batch["id"])
        for batch in data(root, on_error="skip", collate_fn=partial(_collate_unless, bad)).test_dataloader()
    ]


def test_a_batch_lost_to_its_collate_function_leaves_no_rank_a_step_short(root):
    bad = ids(data(root).test_dataloader())[1]
    assert succeeded(on_ranks(2, _sizes_with_a_failing_collate, root, bad)) == [[0, 3], [4, 2]]


def _fit_and_leave(root, loader_alone):
    module = folder(root, val_split=None, shuffle=False)
    try:
        fit(module.train_dataloader() if loader_alone else module, max_epochs=1)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("loader_alone", [False, True])
def test_a_bad_sample_on_one_rank_ends_them_all(damaged, loader_alone):
    outcomes = on_ranks(2, _fit_and_leave, damaged, loader_alone)
    assert "a/000.jpg" in str(outcomes[0])
    assert isinstance(outcomes[1], Exception)


class LooksOnOneRank(Recorder):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            next(iter(self.trainer.datamodule.val_dataloader()))


def _look(root):
    modules = folder(root, val_split=None, on_error="skip"), DatasetDataModule(Stream(9), Stream(9))
    return [len(fit(module, model=LooksOnOneRank(), max_epochs=2).seen["train"]) for module in modules]


def test_one_rank_may_look_at_a_batch_by_itself(damaged):
    assert succeeded(on_ranks(2, _look, damaged)) == [[6, 2], [6, 2]]


def _one_rank_asks_for_the_length(root):
    module = folder(root, val_split=9, on_error="skip")
    module.setup()
    dist.init_process_group("gloo")
    loaders = module.train_dataloader(), module.val_dataloader()
    lengths = [len(each) for each in loaders] if dist.get_rank() == 0 else None
    dist.barrier()
    return lengths, [len(list(each)) for each in loaders]


def test_one_rank_alone_may_ask_for_the_length(root):
    assert on_ranks(2, _one_rank_asks_for_the_length, root) == [([6, 2], [6, 2]), (None, [6, 2])]
