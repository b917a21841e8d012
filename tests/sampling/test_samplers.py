import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler
from torchvision.transforms import v2

from datamodules import OptionError
from tests.data import TO_FLOAT, class_folders, column, folder, ids, jpeg, pixels, write
from tests.training import SaveAfter, fit, in_step_order


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("skewed"), 36, "aaaaaaaaabbc")


class CountsItsPasses:
    def __init__(self, dataset):
        self.size, self.random = len(dataset), random.Random(7)

    def __iter__(self):
        return iter(self.random.sample(range(self.size), self.size))


class UnevenBatches:
    """Another number of batches in each epoch."""

    def __init__(self, dataset):
        self.size = len(dataset)

    def __iter__(self):
        cuts = sorted(random.sample(range(1, self.size), random.randint(4, 9)))
        return (each.tolist() for each in np.split(np.random.permutation(self.size), cuts))


SAMPLERS = {
    "sequential": {"shuffle": False},
    "balanced": {"sampler": "balanced"},
    "per class": {"sample_weights": {"c": 5, "b": 0}},
    "per sample": {"sample_weights": np.arange(36.0)},
    "subset": {"subset": 0.5},
    "reversed": {"sampler": lambda dataset: range(len(dataset) - 1, -1, -1)},
    "torch's": {"sampler": RandomSampler},
    "an instance": {"sampler": SubsetRandomSampler(range(3, 30))},
    "own generator": {"sampler": lambda dataset: RandomSampler(dataset, generator=torch.Generator())},
    "counts its passes": {"sampler": CountsItsPasses},
    "batches": {"sampler": lambda dataset: BatchSampler(RandomSampler(dataset), 5, False)},
    "uneven batches": {"sampler": UnevenBatches},
}


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
def test_ranks_share_one_draw(root, options):
    ranks = [folder(root, rank=rank, world_size=3, **options).train_dataloader() for rank in range(3)]
    alone = folder(root, **options).train_dataloader()
    for _ in range(2):
        assert in_step_order([[pixels([batch]) for batch in each] for each in ranks]) == pixels(alone)


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
def test_a_resume_goes_on_with_the_same_draw(root, options):
    whole = fit(folder(root, **options), max_epochs=4, callbacks=[SaveAfter(12, "saved.ckpt")])
    assert fit(folder(root, **options), "saved.ckpt", max_epochs=4).seen["train"] == whole.seen["train"][12:]
    by_hand = folder(root, **options).train_dataloader()
    assert whole.ids() == [id for _ in range(4) for id in ids(by_hand)]


@pytest.mark.parametrize("name", ["balanced", "torch's", "own generator", "counts its passes", "uneven batches"])
def test_each_epoch_has_another_order(root, name):
    loader = folder(root, **SAMPLERS[name]).train_dataloader()
    assert ids(loader) != ids(loader)


def test_weights_set_the_shares(root):
    assert Counter(column(folder(root, sampler="balanced"), "label")) == {0: 12, 1: 12, 2: 12}
    assert Counter(column(folder(root, sample_weights=[1, 0, 9]), "label")) == {0: 18, 2: 18}
    assert (
        ids(folder(root, **SAMPLERS["reversed"]).train_dataloader()) == column(folder(root, shuffle=False), "id")[::-1]
    )


def test_a_subset_is_stratified_or_as_listed(root):
    assert Counter(column(folder(root, subset=12), "label")) == {0: 9, 1: 2, 2: 1}
    assert column(folder(root, subset=[1, 0], shuffle=False), "id") == ["a/001.jpg", "a/000.jpg"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "balanced", "sample_weights": [1, 1, 1]}, "exclude each other"),
        ({"sampler": "balanced", "shuffle": False}, "exclude each other"),
        ({"sampler": RandomSampler, "buckets": True}, "exclude each other"),
        ({"sample_weights": [1, 2]}, "each of the 36 training samples"),
        ({"sample_weights": [1, -1, 1]}, "none negative"),
        ({"sample_weights": {"d": 1}}, "not a class"),
        ({"sampler": lambda dataset: DistributedSampler(dataset, 2, 0)}, "plain one"),
        ({"sampler": lambda dataset: np.random.default_rng().permutation(36)}, "no seed"),
        ({"sampler": lambda dataset: [36]}, "outside the training set"),
        ({"batch_size": 64, "drop_last": True}, "leaves no batch"),
        ({"buckets": True, "train_transform": [v2.Resize((8, 8)), *TO_FLOAT]}, "bucket decides"),
    ],
)
def test_options_that_cannot_work_say_so(root, options, message):
    with pytest.raises(OptionError, match=message):
        ids(folder(root, **options).train_dataloader())


@pytest.fixture
def shapes(tmp_path):
    sizes = [(90, 45), (44, 88), (60, 62)]
    return write(tmp_path / "shapes", {f"a/{n % 3}-{n}.jpg": jpeg(n, sizes[n % 3]) for n in range(25)})


def test_buckets_follow_the_images_shapes(shapes):
    buckets = [(16, 32), (32, 16), (24, 24)]
    module = folder(shapes, buckets=buckets, val_split=5)
    for batch in [*module.train_dataloader(), *module.val_dataloader()]:
        assert {buckets[int(id[2])] for id in batch["id"]} == {batch["image"].shape[2:]}
    usual = {batch["image"].shape[2:] for batch in folder(shapes, buckets=True, image_size=64).train_dataloader()}
    assert usual == {(48, 80), (80, 48), (64, 64)}


def test_buckets_resume_exactly_also_with_another_batch_size(shapes):
    options = {"buckets": True, "image_size": 32}
    whole = fit(folder(shapes, **options), max_epochs=2, callbacks=[SaveAfter(3, "saved.ckpt")])
    assert fit(folder(shapes, **options), "saved.ckpt", max_epochs=2).seen["train"] == whole.seen["train"][3:]
    seen = [id for batch in whole.seen["train"][:3] for id, _ in batch]
    rest = fit(folder(shapes, batch_size=3, **options), "saved.ckpt", max_epochs=1).ids()
    assert sorted(seen + rest) == sorted(set(whole.ids()))
