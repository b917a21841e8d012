import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist
from torchvision.transforms import v2

from datamodules.cache import folder as cache_folder
from datamodules.cache import pixels as cache
from datamodules.kernel.picture import Picture
from datamodules.table import Files
from tests.data import TO_FLOAT, class_folders, folder, jpeg, pixels, write
from tests.training import on_ranks, succeeded

RECIPES = {
    "random crop": [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()],
    "centre": [v2.Resize(28), v2.CenterCrop(24)],
    "resize, then crop": [v2.Resize(40, v2.InterpolationMode.BICUBIC), v2.RandomCrop(24, 3)],
    "two resizes": [v2.Resize(60), v2.RandomResizedCrop(24)],
    "pad, then resize": [v2.RandomCrop(90, 5), v2.Resize(24)],
    "enlarged": [v2.Resize((500, 500))],
    "edited": [v2.Resize(28), v2.RandomCrop(24), v2.RandAugment(), v2.RandomHorizontalFlip(), v2.RandomErasing()],
    "warped first": [v2.RandomRotation(30), v2.RandomResizedCrop(24), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)],
    "in workers": [v2.RandomResizedCrop(24), v2.JPEG((30, 90))],
    "no geometry": [],
}


@pytest.fixture
def root(tmp_path):
    return write(class_folders(tmp_path / "data", 20, size=(130, 100)), {"a/large.jpg": jpeg(0, (900, 700))})


@pytest.fixture
def reads(monkeypatch):
    """The rows that this process reads from disk."""
    seen, read = [], Files.read
    monkeypatch.setattr(Files, "read", lambda self, row, limit=None: seen.append(row) or read(self, row, limit))
    return seen


def cache_of(module):
    return module.train_dataloader().start().samples.cache


def epochs(root, count=3, **options):
    loader = folder(root, **options).train_dataloader()
    return [pixels(loader) for _ in range(count)]


@pytest.mark.parametrize("size", ["auto", "300KB"])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_it_never_changes_a_pixel(root, recipe, size):
    transform = [*recipe, *TO_FLOAT]
    assert epochs(root, train_transform=transform, cache=size) == epochs(root, train_transform=transform, cache=False)


def test_the_second_epoch_reads_nothing(root, reads):
    epochs(root)
    assert sorted(reads) == list(range(21))


def test_what_does_not_fit_is_decoded_again(root, reads):
    module = folder(root, cache="300KB", shuffle=False, num_workers=0)
    pixels(module.train_dataloader())
    del reads[:]
    pixels(module.train_dataloader())
    assert 0 < len(reads) < 21
    assert cache_of(module).store.file.size <= 300_000


def test_a_cache_dir_serves_the_next_run_and_another_fold(root, tmp_path, reads):
    first = epochs(root, cache_dir=tmp_path / "cache")
    del reads[:]
    assert epochs(root, cache_dir=tmp_path / "cache") == first
    epochs(root, cache_dir=tmp_path / "cache", val_split=None, folds=3, fold=1)
    assert not reads


def test_a_file_that_changed_is_not_served_even_with_its_old_size_and_time(root, tmp_path):
    file = root / "a/000.jpg"
    file.write_bytes(jpeg(0).ljust(9000))
    before, status = epochs(root, cache_dir=tmp_path / "cache"), file.stat()
    file.write_bytes(jpeg(1).ljust(9000))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert epochs(root, cache_dir=tmp_path / "cache") == epochs(root, cache=False) != before


@pytest.mark.parametrize("damage", ["zeros", "cut"])
def test_a_damaged_cache_gives_right_pixels(root, tmp_path, damage):
    expected = epochs(root, cache_dir=tmp_path / "cache")
    (entry,) = cache_folder.entries(tmp_path / "cache")
    with entry.path.open("rb+") as file:
        file.seek(200_000)
        file.write(bytes(100_000)) if damage == "zeros" else file.truncate()
    assert epochs(root, cache_dir=tmp_path / "cache") == expected


def test_a_cache_dir_stays_within_its_size_by_dropping_idle_data(tmp_path, reads):
    roots = [class_folders(tmp_path / name, 20, size=(130, 100)) for name in ("old", "new")]
    for each in roots:
        succeeded(on_ranks(1, _two_epochs, each, {"cache_dir": tmp_path / "cache", "cache": "1MB"}))
        assert sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 1_000_000
    epochs(roots[1], cache_dir=tmp_path / "cache", cache="1MB")
    assert not reads


def _two_epochs(root, options):
    return epochs(root, 2, **options)


def _killed_while_filling(root, options):
    next(iter(folder(root, **options).train_dataloader()))
    os.kill(os.getpid(), signal.SIGKILL)


def _on_a_full_disk(root, options):
    folder(root, cache=False).first_batch()  # Numba may have code to save first
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return _two_epochs(root, options)


def test_a_cache_dir_survives_a_kill_a_full_disk_and_two_jobs_at_once(root, tmp_path):
    expected = epochs(root, 2, cache=False)
    assert on_ranks(1, _on_a_full_disk, root, {"cache_dir": tmp_path / "full"}) == [expected]
    options = {"cache_dir": tmp_path / "cache"}
    assert on_ranks(1, _killed_while_filling, root, options) == [-signal.SIGKILL]
    assert on_ranks(2, _two_epochs, root, options) == [expected, expected]


def _cache_identity(root):
    dist.init_process_group("gloo")
    module = folder(root)
    for _ in range(3):
        pixels(module.train_dataloader())
        dist.barrier()
    return cache_folder.identity(cache_of(module).store.file), cache_of(module).store.used


def test_ranks_on_one_machine_share_one_copy(root):
    alone = folder(root)
    pixels(alone.train_dataloader())
    first, second = succeeded(on_ranks(2, _cache_identity, root))
    assert first == second
    assert first[1] == cache_of(alone).store.used


def test_it_gives_memory_back_when_the_job_needs_it(tmp_path, monkeypatch):
    root = class_folders(tmp_path, 24, size=(500, 400))
    options = {"train_transform": [v2.RandomCrop(300), *TO_FLOAT]}
    expected, module = epochs(root, cache=False, **options), folder(root, **options)
    loader = module.train_dataloader()
    assert pixels(loader) == expected[0]
    held = os.fstat(cache_of(module).store.file.descriptor).st_blocks
    monkeypatch.setattr(cache, "available_memory", lambda: 1_000_000)
    monkeypatch.setattr(cache, "_SECONDS_BETWEEN_CHECKS", 0)
    assert [pixels(loader), pixels(loader)] == expected[1:]
    assert os.fstat(cache_of(module).store.file.descriptor).st_blocks < held / 3


def test_remapping_does_not_let_another_writer_in():
    store = cache.PixelCache(cache.CacheConfig(None, None, "test", 10)).store
    store.file.grow(4096)
    store.file.view(4096)
    with ThreadPoolExecutor(1) as pool, store._locked():
        store.file.grow(8192)
        pool.submit(store.file.view, 8192).result()
        rival = f"import fcntl; fcntl.flock(open({store.file.path!r}), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert b"BlockingIOError" in subprocess.run([sys.executable, "-c", rival], capture_output=True).stderr


def _filled_and_read_back(count):
    dist.init_process_group("gloo")
    shared = cache.PixelCache(cache.CacheConfig(300 << 20, None, "test", 20_000), os.environ["MASTER_PORT"])
    dist.barrier()

    def put(number):
        level = 1 + number % 4 + 4 * dist.get_rank()
        picture = Picture.of(np.full((96, 96, 3), level, np.uint8))
        offset = shared.put(shared.key(b"%d" % level, b"%d" % number), picture)
        shared.store.picture(offset)  # which maps the grown file again
        return offset, level

    with ThreadPoolExecutor(4) as pool:
        placed = list(pool.map(put, range(count)))
    dist.barrier()
    return sum((shared.store.picture(offset).pixels == level).all() for offset, level in placed)


def test_ranks_that_write_and_read_at_once_keep_their_records_whole():
    assert on_ranks(2, _filled_and_read_back, 3000) == [3000, 3000]


def test_records_from_many_threads_stay_whole():
    store = cache.PixelCache(cache.CacheConfig(None, None, "test", 400))
    pictures = {
        store.key(b"", b"%d" % n): Picture.of(np.full((n % 30 + 1, 7, 3), n % 256, np.uint8)) for n in range(400)
    }
    with ThreadPoolExecutor(4) as pool:
        offsets = list(pool.map(store.put, pictures, pictures.values()))
    for offset, picture in zip(offsets, pictures.values(), strict=True):
        assert np.array_equal(store.store.picture(offset).pixels, picture.pixels)
