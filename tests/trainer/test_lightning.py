"""Lightning's own features, under a stock Trainer."""

import threading

import lightning
import psutil
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader

from datamodules import DataError
from tests.data import class_folders, folder, ids
from tests.training import Recorder, fit, trainer


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 30)


def data(root, **options):
    return folder(root, val_split=6, test_split=4, **options)


def test_overfit_batches_repeats_the_same_samples(root):
    seen = fit(data(root), max_epochs=3, overfit_batches=2).ids()
    assert seen == seen[:8] * 3


def test_limits_take_other_batches_in_each_epoch(root):
    model = fit(data(root), max_epochs=2, limit_train_batches=0.4, limit_val_batches=1)
    assert (len(model.ids()), len(model.ids("val"))) == (16, 8)
    assert model.ids()[:8] != model.ids()[8:]


def test_fast_dev_run_and_val_check_interval(root):
    assert {stage: len(batches) for stage, batches in fit(data(root), fast_dev_run=True).seen.items()} == {
        "train": 1,
        "val": 1,
    }
    assert len(fit(data(root), max_epochs=1, val_check_interval=2, num_sanity_val_steps=1).ids("val")) == 4 + 2 * 6


def test_reloading_follows_a_new_batch_size_and_image_size(root):
    class Grows(Recorder):
        def training_step(self, batch):
            self.seen["shapes"].append(tuple(batch["image"].shape))
            return super().training_step(batch)

        def on_train_epoch_end(self):
            self.trainer.datamodule.batch_size, self.trainer.datamodule.image_size = 10, 24

    model = fit(data(root), model=Grows(), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert model.seen["shapes"] == [(4, 3, 16, 16)] * 5 + [(10, 3, 24, 24)] * 2
    assert model.ids() == fit(data(root), max_epochs=2).ids()


def test_the_tuner_leaves_the_fit_at_its_start(root):
    module, model, tuned = data(root), Recorder(), trainer(max_epochs=2)
    size = Tuner(tuned).scale_batch_size(model, datamodule=module, max_trials=2)
    model.seen.clear()
    tuned.fit(model, module)
    assert len(model.seen["train"][0]) == size == module.batch_size
    assert model.ids() == fit(data(root), max_epochs=2).ids()


def test_a_second_fit(root):
    module, model, same = data(root), Recorder(), trainer(max_epochs=1)
    same.fit(model, module)
    same.fit_loop.max_epochs = 2
    same.fit(model, module)
    assert model.samples() == fit(data(root), max_epochs=2).samples() == fit(module, max_epochs=2).samples()


def test_looking_at_batches_before_or_during_a_fit_changes_nothing(root):
    class Looks(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.datamodule.train_dataloader()))
            next(iter(trainer.train_dataloader))

    module = data(root)
    next(iter(module.train_dataloader()))
    assert fit(module, max_epochs=2, callbacks=[Looks()]).samples() == fit(data(root), max_epochs=2).samples()


def test_within_a_combined_loader(root):
    class TakesOne(Recorder):
        def training_step(self, batch):
            return super().training_step(batch["long"])

    loaders = CombinedLoader(
        {"long": data(root).train_dataloader(), "short": data(root, subset=8).train_dataloader()}, "max_size_cycle"
    )
    assert fit(loaders, model=TakesOne(), max_epochs=2).samples() == fit(data(root), max_epochs=2).samples()


def test_a_trainer_of_the_separate_package_is_refused_clearly(root):
    import pytorch_lightning

    class Model(pytorch_lightning.LightningModule):
        def validation_step(self, batch):
            pass

    with pytest.raises(Exception, match="import lightning"):
        pytorch_lightning.Trainer(logger=False).validate(Model(), datamodule=data(root))


def test_no_thread_or_process_outlives_a_fit(root):
    before = set(threading.enumerate()), set(psutil.Process().children())
    module = data(root, target_transform=abs)
    fit(module, max_epochs=1)
    assert set(threading.enumerate()) <= before[0]
    assert set(psutil.Process().children()) <= before[1]


def test_missing_splits(root):
    module = folder(root)
    assert "val" not in fit(module, max_epochs=1).seen
    assert len(ids(module.predict_dataloader())) == 30
    with pytest.raises(DataError, match="set test_split"):
        module.test_dataloader()


def test_the_state_is_plain_values_and_holds_no_path(root):
    module = data(root)
    fit(module, max_epochs=1)
    torch.save(module.state_dict(), "state.pt")
    assert torch.load("state.pt", weights_only=True) == module.state_dict()
    assert root.name not in repr(module.state_dict())
