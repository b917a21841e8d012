"""The cache never serves another sample, or a file that changed before the fit; and it goes when its module does."""

import errno
import gc
import os
import random
import weakref

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

import datamodules as dms
from datamodules.cache import folder as cache_folder
from datamodules.cache import pixels as cache
from datamodules.kernel.picture import Picture
from datamodules.loading.images import ImageBatch
from tests.app.running import command
from tests.data import PLAIN, TO_FLOAT, class_folders, encode, folder, noise, pixels, rows, tar, write
from tests.servers import http_server
from tests.training import fit, on_ranks, succeeded
from tests.transforms.test_fidelity import moves, resizes


def grey(level):
    return encode(Image.new("RGB", (8, 8), (level,) * 3), "BMP")


def levels(loader):
    """What each sample's caption says, and what its image shows."""
    return [(int(row["text"]), int(row["image"][0, 0, 0])) for row in rows(loader)]


def right(*numbers):
    return [(number, number) for number in numbers]


def shard(path, *numbers):
    members = [each for at, n in enumerate(numbers) for each in ((f"{at}.bmp", grey(n)), (f"{at}.txt", str(n)))]
    os.replace(tar(path.with_name("new"), members), path)
    return path


def test_a_module_that_is_given_other_data():
    def dataset(*numbers):
        images = [{"bytes": grey(n), "path": None} for n in numbers]
        return datasets.Dataset.from_dict({"image": images, "text": list(map(str, numbers))})

    module = dms.HuggingFaceDataModule(dataset(1, 2, 3), **PLAIN)
    old = module.train_dataloader()
    assert levels(old) == right(1, 2, 3)
    module.path = dataset(4, 5, 6)
    assert levels(module.train_dataloader()) + levels(old) == right(4, 5, 6, 1, 2, 3)


def _resorted(root):
    dist.init_process_group("gloo")
    module, loaders, seen = dms.ManifestDataModule(root / "first.csv", **PLAIN), [], []
    for name in ("first.csv", "second.csv"):
        module.train = root / name
        loaders.append(loader := module.train_dataloader())  # the first one's memo stays alive
        seen += levels(loader) + levels(loader)
    return seen


def test_a_manifest_in_another_order_on_two_ranks(tmp_path):
    write(tmp_path, {f"{n}.bmp": grey(n) for n in range(6)})
    for name, order in (("first.csv", range(6)), ("second.csv", [0, 5, 4, 3, 2, 1])):
        write(tmp_path, {name: "image,text\n" + "".join(f"{n}.bmp,{n}\n" for n in order)})
    first, second = succeeded(on_ranks(2, _resorted, tmp_path))
    assert first + second == right(*[0, 1, 2] * 2, *[0, 5, 4] * 2, *[3, 4, 5] * 2, *[3, 2, 1] * 2)


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_urls_that_differ_only_in_their_query(tmp_path, kind):
    for name, numbers in (("a", (10, 11)), ("b", (20, 21))):
        shard(tmp_path / f"{name}.tar", *numbers)
        table = pa.table({"image": list(map(grey, numbers)), "text": list(map(str, numbers))})
        pq.write_table(table, tmp_path / f"{name}.parquet", compression="none")
        os.utime(tmp_path / f"{name}.{kind}", ns=(0, 0))  # the server's tag
    make = dms.WebDatasetDataModule if kind == "tar" else dms.ManifestDataModule
    with http_server(tmp_path) as server:
        module = make([f"{server.url}/get.{kind}?file={name}.{kind}" for name in "ab"], **PLAIN)
        assert levels(loader := module.train_dataloader()) + levels(loader) == right(10, 11, 20, 21) * 2


@pytest.mark.parametrize("given", ["module", "loader"])
def test_files_that_are_rewritten_between_two_fits(tmp_path, given):
    module = folder(class_folders(tmp_path / "data", 6))
    data = module if given == "module" else module.train_dataloader()
    before = fit(data, max_epochs=2).samples()
    write(tmp_path / "data", {"a/000.jpg": grey(9)})
    assert fit(data, max_epochs=2).samples() == fit(folder(tmp_path / "data"), max_epochs=2).samples() != before


def test_a_second_fit_takes_the_shards_as_they_are_then(tmp_path):
    module = dms.WebDatasetDataModule(shard(tmp_path / "a.tar", 1, 2), **PLAIN)
    fit(module, max_epochs=1)
    shard(tmp_path / "a.tar", 3, 4, 5)
    assert len(fit(module, max_epochs=1).ids()) == 3
    assert levels(module.dataloader("train")) == right(3, 4, 5)


@pytest.mark.parametrize("remote", [False, True])
def test_a_shard_that_is_replaced_is_no_bad_sample_and_poisons_nothing(tmp_path, remote):
    path = shard(tmp_path / "a.tar", 1, 2)
    with http_server(tmp_path) as server:
        options = {**PLAIN, "on_error": "skip", "cache_dir": tmp_path / "cache"}
        module = dms.WebDatasetDataModule(f"{server.url}/a.tar" if remote else path, **options)
        loader = module.train_dataloader()
        shard(path, 2, 1)
        with pytest.raises(dms.DataError, match="changed or replaced"):
            levels(loader)
        assert levels(module.with_options().train_dataloader()) == right(2, 1)


def test_remote_parquet_that_is_replaced(tmp_path):
    def save(*numbers):
        table = pa.table({"image": list(map(grey, numbers)), "text": list(map(str, numbers))})
        pq.write_table(table, tmp_path / "a.parquet", compression="none")

    save(1, 2)
    with http_server(tmp_path) as server:
        loader = dms.ManifestDataModule(f"{server.url}/a.parquet", **PLAIN).train_dataloader()
        save(2, 1)
        with pytest.raises(dms.DataError, match="changed or replaced"):
            levels(loader)


def test_a_shard_may_get_another_mode_or_link(tmp_path):
    loader = dms.WebDatasetDataModule(path := shard(tmp_path / "a.tar", 1, 2), **PLAIN).train_dataloader()
    path.chmod(0o400)
    os.link(path, tmp_path / "link")
    assert levels(loader) == right(1, 2)


def test_a_header_that_is_older_than_its_records(tmp_path):
    def opened():
        return cache.PixelCache(cache.CacheConfig(None, tmp_path, "test", 10))

    def put(into, level):
        return into.put(into.key(b"", b"%d" % level), Picture.of(np.full((9, 9, 3), level, np.uint8)))

    before = opened()
    put(before, 1)
    header = os.pread(before.store.file.descriptor, 4096, 0)
    put(before, 2)
    os.pwrite(before.store.file.descriptor, header, 0)
    after = opened()
    found = after.find(after.key(b"", b"2"))
    put(after, 3)
    assert np.unique(after.store.picture(found).pixels).tolist() == [2]


STEPS = st.one_of(moves(), resizes([v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC]))


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return write(tmp_path_factory.mktemp("noise"), {f"a/{n}.png": encode(noise(n, (97, 83))) for n in range(6)})


@settings(max_examples=60)
@given(st.integers(30, 90), st.lists(STEPS, min_size=2, max_size=3))
def test_no_recipe_gives_other_pixels_from_the_cache(noisy, side, steps):
    def outcome(cache):
        transform = [v2.Resize(side), *steps, v2.PILToTensor()]
        loader = folder(noisy, train_transform=transform, cache=cache, num_workers=0).train_dataloader()
        try:
            return pixels(loader) + pixels(loader)
        except dms.DataError as error:  # a crop that is larger than the image
            return str(error)

    assert outcome("auto") == outcome(False)


def test_a_flip_between_two_resizes(noisy):
    transform = [v2.Resize(71), v2.RandomHorizontalFlip(), v2.RandomResizedCrop(48), v2.PILToTensor()]
    first, second = (
        folder(noisy, train_transform=transform, cache=each).train_dataloader() for each in ("auto", False)
    )
    assert [pixels(first) for _ in range(20)] == [pixels(second) for _ in range(20)]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_it_goes_with_its_module(tmp_path, no_collector):
    module = folder(class_folders(tmp_path))
    pixels(loader := module.train_dataloader())
    kept = weakref.ref(loader.start().samples.cache)
    loader.close()
    del loader
    assert kept()
    del module
    assert kept() is None


def test_a_sweep_does_not_pile_caches_up(tmp_path, no_collector):
    class_folders(tmp_path, 4, size=(400, 300))
    caches = []
    for _ in range(3):
        module = folder(tmp_path, train_transform=[v2.RandomCrop(8), *TO_FLOAT])
        fit(module, max_epochs=4)
        caches.append(weakref.ref(module.train_dataloader().start().samples.cache))
    assert [each() is None for each in caches] == [True, True, False]


def test_clearing_spares_the_shards_of_a_running_job(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DATAMODULES_HOME", str(tmp_path / "home"))
    packed = tar(tmp_path / "a.tgz", {"0.bmp": grey(7), "0.txt": "7"}, "w:gz")
    loader = dms.WebDatasetDataModule(packed, **PLAIN).train_dataloader()
    assert command("cache", "--clear") == 0
    assert "a job is using it" in capsys.readouterr().out
    assert levels(loader) == right(7)
    loader.close()
    del loader
    gc.collect()
    assert command("cache", "--clear") == 0
    assert {path.name for path in (tmp_path / "home/indexes").rglob("*")} == {"jobs", "jobs.lock"}


def test_a_cache_dir_on_a_disk_that_is_full_from_the_start(tmp_path, monkeypatch):
    def no_room(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    root = class_folders(tmp_path / "data", 5)
    expected = pixels(folder(root).train_dataloader())
    monkeypatch.setattr(type(tmp_path), "mkdir", no_room)
    assert pixels(folder(root, cache_dir=tmp_path / "cache").train_dataloader()) == expected


def test_a_cache_dir_that_cannot_be_one(tmp_path):
    root = class_folders(tmp_path, 5)
    with pytest.raises(dms.OptionError, match=r"cache_dir=.*cannot be used"):
        pixels(folder(root, cache_dir=root / "a/000.jpg/cache").train_dataloader())


def filled(config):
    store, picture = cache.PixelCache(config), Picture.of(np.ones((100, 100, 3), np.uint8))
    while store.put(random.randbytes(16), picture):
        assert store.store.used < 8_000_000
    return store.store.used


def test_auto_takes_a_quarter_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(cache, "available_memory", lambda: 3_000_000)  # what is left once it has its quarter
    assert 950_000 < filled(cache.CacheConfig(None, None, "test", 100)) <= 1_000_000


def test_a_cache_dir_takes_a_quarter_of_the_free_disk(tmp_path, monkeypatch):
    usage = cache_folder.shutil.disk_usage(tmp_path)._replace(free=3_000_000)
    monkeypatch.setattr(cache_folder.shutil, "disk_usage", lambda path: usage)
    assert 950_000 < filled(cache.CacheConfig(None, tmp_path, "test", 100)) <= 1_000_000


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_given_size_is_used_and_kept(tmp_path, on_disk):
    assert 1_950_000 < filled(cache.CacheConfig(2_000_000, tmp_path if on_disk else None, "test", 100)) <= 2_000_000


def test_memory_that_is_released_while_a_batch_is_made_gives_no_zeros(tmp_path, monkeypatch):
    options = {"train_transform": [v2.RandomCrop(64), *TO_FLOAT], "num_workers": 0}
    root = class_folders(tmp_path, 8, size=(100, 100))
    loader, uncached = (
        folder(root, **options).train_dataloader(),
        folder(root, cache=False, **options).train_dataloader(),
    )
    assert pixels(loader) == pixels(uncached)
    jobs = ImageBatch.jobs

    def released_once_found(self, *arguments):
        found = jobs(self, *arguments)
        if not (store := loader.start().samples.cache.store).floor:
            store.shrink(0)  # as another rank may
        return found

    expected = pixels(uncached)
    monkeypatch.setattr(ImageBatch, "jobs", released_once_found)
    assert pixels(loader) == expected
