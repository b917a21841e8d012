"""What the cache keeps, and when."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from datamodules.cache import seek
from datamodules.decode.jpeg import Jpeg
from datamodules.loading.kept import KeptPictures
from tests.data import TO_FLOAT, class_folders, folder, jpeg, pixels, png, write
from tests.training import Recorder, fit, trainer

SIZE = (400, 300)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 12, size=SIZE)


@pytest.fixture
def kept(monkeypatch):
    """The files whose pixels are put in the cache."""
    names, put = [], KeptPictures.put

    def watched(self, row, *arguments):
        put(self, row, *arguments)
        if self.find(row)[0]:
            names.append(self._column.name(row).rpartition("/")[2])

    monkeypatch.setattr(KeptPictures, "put", watched)
    return names


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({"max_epochs": 1}, 0),
        ({"max_epochs": 2}, 0),
        ({"max_epochs": 3}, 4),  # validation's small pictures pay sooner
        ({"max_epochs": 5}, 12),
        ({"max_steps": 2}, 0),
        ({"max_steps": 10}, 12),
        ({"max_epochs": 4, "limit_train_batches": 1, "limit_val_batches": 0}, 0),
        ({"max_epochs": 2, "val_check_interval": 1}, 4),
    ],
)
def test_a_fit_fills_it_only_if_that_pays(root, kept, limits, count):
    fit(folder(root, val_split=4), **limits)
    assert len(kept) == count


def test_one_pass_of_evaluation_never_fills_it(root, kept):
    module = folder(root, val_split=3, test_split=3)
    for stage in ("validate", "test", "predict"):
        getattr(trainer(), stage)(Recorder(), module)
    pixels(folder(root).dataloader("train", augment=False))
    pixels(loader := folder(root).predict_dataloader())
    assert not kept
    pixels(loader)
    assert len(kept) == 12


def test_files_without_a_seek_index_get_the_room_first(tmp_path, kept):
    files = {f"a/{n}.jpg": jpeg(n, SIZE) for n in range(12)}
    files |= {"a/p.png": png(0, SIZE), "a/q.jpg": jpeg(0, SIZE, progressive=True)}
    options = {"image_size": 96, "shuffle": False, "num_workers": 0}
    loader = folder(write(tmp_path, files), cache=1_200_000, **options).train_dataloader()
    uncached = folder(tmp_path, cache=False, **options).train_dataloader()
    assert (pixels(loader), kept) == (pixels(uncached), ["p.png", "q.jpg"])
    assert [pixels(loader) for _ in range(3)] == [pixels(uncached) for _ in range(3)]
    assert kept == ["p.png", "q.jpg", "0.jpg"]


def test_a_few_kilobytes_an_image_go_to_seek_indexes(root, tmp_path, kept, monkeypatch):
    root, marks, marks_of = shutil.copytree(root, tmp_path / "data"), {}, seek.SeekIndexes.marks
    monkeypatch.setattr(seek.SeekIndexes, "marks", lambda *given: marks.setdefault(given[1:], marks_of(*given)))
    loader, uncached = (folder(root, image_size=96, cache=each).train_dataloader() for each in (12 * 4700, False))
    assert [pixels(loader) for _ in range(3)] == [pixels(uncached) for _ in range(3)]
    assert (kept, len(marks), all(np.count_nonzero(each) > 100 for each in marks.values())) == ([], 12, True)
    write(root, {"a/000.jpg": jpeg(99, SIZE)})
    assert pixels(loader) == pixels(uncached)


BOXES = st.tuples(*[st.floats(0, 0.99)] * 2, *[st.floats(0.01, 1)] * 2)


@settings(max_examples=150)
@given(
    st.tuples(st.integers(170, 260), st.integers(170, 260)),
    st.integers(0, 2),
    st.sampled_from([0, 0, 1, 7, 40]),
    st.integers(1, 600),
    st.lists(st.tuples(st.sampled_from([1, 1, 2, 8]), BOXES), min_size=2, max_size=5),
)
def test_a_seek_index_never_changes_a_pixel(size, subsampling, interval, count, crops):
    file = Jpeg.parse(jpeg(count, size, quality=97, subsampling=subsampling, restart_marker_blocks=interval))
    marks = np.zeros(count, np.uint64)
    for reduction, (top, left, height, width) in crops:
        rows, columns = size[1] // reduction, size[0] // reduction
        corner = int(top * rows), int(left * columns)
        box = *corner, corner[0] + 1 + int(height * rows), corner[1] + 1 + int(width * columns)
        assert np.array_equal(file.decode(reduction, box, marks)[0], file.decode(reduction, box)[0])


def test_a_seek_index_spares_the_codes_before_the_crop():
    data, marks, box = jpeg(0, SIZE), np.zeros(200, np.uint64), (200, 200, 300, 400)
    expected = Jpeg.parse(data).decode(1, box, marks)[0]
    at = data.index(b"\x55", 3000)
    assert np.array_equal(Jpeg.parse(data[:at] + b"\x00" + data[at + 1 :]).decode(1, box, marks)[0], expected)


def _run(root, tmp_path, transform=None, **options):
    transform = [*(transform or [v2.RandomResizedCrop(96)]), *TO_FLOAT]
    module = folder(root, train_transform=transform, image_size=None, num_workers=0, **options)
    cached = module.with_options(cache_dir=tmp_path / "cache").train_dataloader()
    assert pixels(cached) == pixels(module.with_options(cache=False).train_dataloader())


def test_a_cache_dir_serves_a_new_copy_and_other_random_steps(root, tmp_path, kept):
    _run(root, tmp_path)
    assert len(kept) == 12
    _run(shutil.copytree(root, tmp_path / "staged", copy_function=shutil.copyfile), tmp_path)
    _run(root, tmp_path, [v2.RandomResizedCrop(128, (0.3, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4)])
    assert len(kept) == 12
    _run(root, tmp_path, [v2.RandomResizedCrop(8)])  # which is decoded at a smaller scale
    assert len(kept) == 24


def test_a_cache_dir_reclaims_the_records_of_files_that_changed(tmp_path, kept):
    root = write(tmp_path / "data", {f"a/{n}.png": png(n, SIZE) for n in range(6)})
    _run(root, tmp_path, cache=2_400_000)
    write(root, {f"a/{n}.png": png(10 + n, SIZE) for n in range(3)})
    for _ in range(3):
        _run(root, tmp_path, cache=2_400_000)
    assert sorted(kept[6:]) == ["0.png", "1.png", "2.png"]
