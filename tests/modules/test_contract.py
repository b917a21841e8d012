"""The guarantees, for every module."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.modules.cases import CASES, COUNT, module
from tests.training import Recorder, SaveAfter, fit, in_step_order, on_ranks, succeeded, trainer

pytestmark = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


def seen(loader):
    recorder = Recorder()
    for batch in loader:
        recorder._scores("train", batch)
    return recorder.seen["train"]


def flat(batches):
    return [sample for batch in batches for sample in batch]


def test_splits_are_disjoint_whole_and_the_same_for_every_seed(root, name):
    first, second = module(name, root, seed=1), module(name, root, seed=2)
    train, val = ([id for id, _ in flat(seen(each))] for each in (first.train_dataloader(), first.val_dataloader()))
    assert (len(train), len(val), len({*train, *val})) == (COUNT - 5, 5, COUNT)
    assert val == [id for id, _ in flat(seen(second.val_dataloader()))]
    assert train != [id for id, _ in flat(seen(second.train_dataloader()))]


def test_training_changes_with_each_pass_and_evaluation_never(root, name):
    data = module(name, root)
    train, val = data.train_dataloader(), data.val_dataloader()
    assert seen(train) != seen(train)
    assert seen(val) == seen(val)


def test_pixels_depend_on_neither_workers_nor_cache_nor_batch_size(root, name):
    settings = {"num_workers": 0, "cache": False}, {"num_workers": 3, "batch_size": 5}
    first, second = (module(name, root, **each).train_dataloader() for each in settings)
    for _ in range(2):
        assert flat(seen(first)) == flat(seen(second))


def test_loading_leaves_the_callers_generators_alone(root, name):
    def states():
        return pickle.dumps([torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()])

    data = module(name, root, num_workers=0)
    before = states()
    seen(data.train_dataloader())
    assert states() == before


def test_a_resume_goes_on_with_the_next_sample(root, name):
    whole = fit(module(name, root), max_epochs=2, callbacks=[SaveAfter(3, "saved.ckpt")])
    assert fit(module(name, root), "saved.ckpt", max_epochs=2).seen["train"] == whole.seen["train"][3:]


def _fit_and_predict(data):
    model = fit(data, max_epochs=2)
    trainer().predict(model, data)
    return dict(model.seen)


def test_three_real_ranks_see_what_one_does(root, name):
    ranks, alone = succeeded(on_ranks(3, _fit_and_predict, module(name, root))), _fit_and_predict(module(name, root))
    for stage in ("train", "val", "predict"):
        assert in_step_order([each[stage] for each in ranks]) == flat(alone[stage])


def test_its_datasets_work_in_a_stock_dataloader(root, name):
    data = module(name, root)
    data.setup("fit")
    ids = [
        sample["id"] for batch in DataLoader(data.val_dataset, 2, num_workers=1, collate_fn=list) for sample in batch
    ]
    assert ids == [id for id, _ in flat(seen(data.val_dataloader()))]
    assert len(pickle.loads(pickle.dumps(data.train_dataset))) == COUNT - 5
