"""What users stored with any release must open. `stored/` has a sample of each format version, never to be remade."""

import json
from pathlib import Path

import pytest

from datamodules import ResumeError, WebDatasetDataModule
from tests.data import PLAIN, class_folders, column, folder, ids
from tests.training import fit

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def root(tmp_path):
    return class_folders(tmp_path / "data", 12)


def test_checkpoint_version_1(root):
    """Saved after two steps of the second epoch, with seed 7."""
    resumed = fit(folder(root, val_split=2, batch_size=3), STORED / "state-1.ckpt", max_epochs=2)
    assert resumed.ids() == ["b/004.jpg", "a/000.jpg", "c/002.jpg", "c/008.jpg"]


def test_split_file_version_1(root):
    module = folder(root, val_split=None, split_file=STORED / "split-1.csv")
    assert (ids(module.val_dataloader()), ids(module.test_dataloader())) == (
        ["a/003.jpg", "c/005.jpg"],
        ["a/006.jpg", "b/010.jpg"],
    )


def test_packed_shards_version_1():
    module = WebDatasetDataModule(STORED / "pack-1", **PLAIN)
    listed = {
        each["id"]: module.classes[label]
        for each, label in zip(column(module, "json"), column(module, "label"), strict=True)
    }
    assert listed == {"ant/000.jpg": "ant", "bee/001.jpg": "bee"}


def test_state_from_a_later_release_asks_for_an_upgrade(root):
    module = folder(root)
    with pytest.raises(ResumeError, match="upgrade"):
        module.load_state_dict({**json.loads(json.dumps(module.state_dict())), "version": 2})
