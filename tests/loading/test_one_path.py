"""Datasets and mixtures go the way that tables do, so they get buckets, device normalisation and read-ahead."""

import time

import pytest
import torch
from lightning_utilities import apply_to_collection
from torchvision.transforms import v2

import datamodules as dms
from datamodules.tools import bench, check
from tests.data import PLAIN, TO_FLOAT, class_folders, column, folder, jpeg, photo, pixels, rows, tar, write
from tests.servers import http_server
from tests.tiny import tokenizer

SHAPES = [(16, 32), (24, 24), (32, 16)]
SIZES = [(60, 30), (31, 30), (20, 45)] * 4


@pytest.fixture(params=["dataset", "mixture"])
def module(request, tmp_path):
    samples = [(photo(n, size), n % 2) for n, size in enumerate(SIZES)]
    dataset = dms.DatasetDataModule(samples, image_size=24, classes=["a", "b"], batch_size=4)
    if request.param == "dataset":
        return dataset
    root = write(tmp_path, {f"a/{n}.jpg": jpeg(99 + n, size) for n, size in enumerate(SIZES)})
    return dms.MixedDataModule([dataset, folder(root, image_size=24)], batch_size=4, as_tuple=["image", "label"])


def test_buckets(module):
    loader = module.with_options(buckets=SHAPES).train_dataloader()
    assert sorted({tuple(images.shape[2:]) for images, _ in loader}) == SHAPES
    assert sum(len(labels) for _, labels in loader) == len(module.train_dataset)


def test_normalising_on_the_device(module):
    plain, late = (module.with_options(normalize_on_device=each).train_dataloader() for each in (False, True))
    torch.testing.assert_close(list(plain), list(late), check_device=False)
    assert late.dataset[0][0].dtype == torch.uint8


def test_the_tools(module):
    assert check(module).samples == {"train": len(module.train_dataset)}
    assert module.preview(count=2).width > 100
    assert bench(module, seconds=0.01).stages["transform"] > 0


def test_modules_that_normalise_differently_cannot_do_so_on_the_device(tmp_path):
    parts = [folder(class_folders(tmp_path, 3), train_transform=each) for each in (None, TO_FLOAT)]
    with pytest.raises(dms.OptionError, match="alike"):
        dms.MixedDataModule(parts, normalize_on_device=True).train_dataloader()


def test_a_mixture_reads_remote_images_ahead(tmp_path):
    shard = tar(tmp_path / "a.tar", [each for n in range(20) for each in ((f"{n}.jpg", jpeg(n)), (f"{n}.cls", "0"))])
    local = folder(class_folders(tmp_path / "photos", 9), image_size=None)
    options = {"image_size": 8, "val_split": 0, "batch_size": 2, "num_workers": 0}
    with http_server(tmp_path, delay=0.02) as server:
        near, far = (
            dms.MixedDataModule([local, dms.WebDatasetDataModule(each)], **options).train_dataloader()
            for each in (shard, f"{server.url}/a.tar")
        )
        server.requests = 0
        batches = iter(far)
        seen = [next(batches) for _ in range(4)]
        for _ in range(600):  # the requests come from other threads
            if is_ahead := server.requests > sum(int(batch["module"].sum()) for batch in seen):
                break
            time.sleep(0.05)
        assert is_ahead
        assert pixels([*seen, *batches]) == pixels(near)


def test_mixtures_nest(tmp_path):
    first, second = (
        folder(class_folders(tmp_path / name, 2, name), image_size=side) for name, side in (("a", 8), ("b", 9))
    )
    module = dms.MixedDataModule([first, dms.MixedDataModule([first, second])], shuffle=False)
    seen = [(row["id"], row["module"], row["label"], len(row["image"][0])) for row in rows(module.train_dataloader())]
    assert seen[::2] == [("0/a/000.jpg", 0, 0, 8), ("1/0/a/000.jpg", 1, 0, 8), ("1/1/b/000.jpg", 1, 1, 9)]


def test_drop_last_leaves_no_bucket_untrained(tmp_path):
    write(tmp_path, {f"a/{n}.jpg": jpeg(n, (20, 45) if n < 2 else (31, 30)) for n in range(9)})
    loader = folder(tmp_path, buckets=SHAPES, drop_last=True).train_dataloader()
    assert len({row["id"] for _ in range(6) for row in rows(loader)}) == 9


def captioned(root, **options):
    write(root, {name: each for n in range(4) for name, each in ((f"{n}.jpg", jpeg(n)), (f"{n}.txt", "x" * (n + 1)))})
    return dms.PairedImageDataModule(root, **{**PLAIN, **options})


@pytest.mark.parametrize("limit", [24, 10**30])
@pytest.mark.parametrize("mixed", [False, True])
def test_tokens_are_those_of_the_final_caption(tmp_path, limit, mixed):
    def edit(sample):
        return {**sample, "text": f"new {sample['text']}", "had": len(sample["input_ids"])}

    words = tokenizer(limit)
    options = {"tokenizer": words, "train_sample_transform": edit}
    parts = [captioned(tmp_path), captioned(tmp_path, subset=[0])]
    module = dms.MixedDataModule(parts, **options) if mixed else captioned(tmp_path, **options)
    batch = module.first_batch()
    texts = words.batch_decode(batch["input_ids"], skip_special_tokens=True)
    assert [text.replace(" ", "") for text in texts] == [text.replace(" ", "") for text in batch["text"]]
    assert (batch["text"][0][:3], batch["input_ids"].ndim) == ("new", 2)


def test_tokens_that_the_user_has_edited_stay(tmp_path):
    def edit(sample):
        return {**sample, "text": "other", "input_ids": sample["input_ids"] * 0}

    assert not captioned(tmp_path, tokenizer=tokenizer(), sample_transform=edit).first_batch()["input_ids"].any()


def test_bytes_pass_through_without_lightning_looking_into_them(tmp_path):
    shard = tar(tmp_path / "a.tar", {"0.jpg": jpeg(0), "0.bin": b"abc", "1.jpg": jpeg(1), "1.bin": b"de"})
    module = dms.WebDatasetDataModule(shard, **PLAIN)
    visited = []
    batch = apply_to_collection(next(iter(module.train_dataloader())), int, visited.append)
    assert (visited, list(batch["bin"]), column(module, "bin")) == ([], [b"abc", b"de"], [b"abc", b"de"])


def test_a_known_transform_that_is_changed_in_place(tmp_path):
    resize = v2.Resize((8, 8))
    module = folder(class_folders(tmp_path, 3), train_transform=[resize, *TO_FLOAT])
    rows(loader := module.train_dataloader())
    resize.size = [9, 9]
    with pytest.raises(dms.OptionError, match="a new loader"):
        rows(loader)
    assert rows(module.train_dataloader())[0]["image"].shape == (3, 9, 9)


class Curriculum(torch.utils.data.Dataset):
    level = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.level


def test_a_dataset_that_is_changed_in_place_reaches_the_workers():
    dataset = Curriculum()
    loader = dms.DatasetDataModule(dataset, num_workers=1).train_dataloader()
    for dataset.level in (1, 2):
        assert next(iter(loader)).tolist() == [dataset.level] * 2
