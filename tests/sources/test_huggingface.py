import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from datamodules import DataError, HuggingFaceDataModule, OptionError
from tests.data import PLAIN, class_folders, column, hwc, ids, jpeg, photo, png, rows, tar, write
from tests.training import SaveAfter, fit

NAMES = ["zebra", "ant"]


@pytest.fixture
def datasets():
    import datasets

    return datasets


@pytest.fixture
def dataset(datasets):
    rows = {"image": [photo(n) for n in range(10)], "label": [n % 2 for n in range(10)], "number": list(range(10))}
    return datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=NAMES))


def read(path, **options):
    return HuggingFaceDataModule(path, **{**PLAIN, **options})


def assert_rows(module, numbers):
    seen = rows(module.train_dataloader())
    assert [(int(row["number"]), int(row["label"])) for row in seen] == [(n, n % 2) for n in numbers]
    assert all((hwc(row["image"]) == photo(n)).all() for row, n in zip(seen, numbers, strict=True))
    assert module.classes == NAMES


def test_select_shuffle_and_map_are_honoured_and_images_stay_bytes(dataset, datasets, monkeypatch):
    shuffled, mapped = dataset.shuffle(0), dataset.map(lambda row: {"extra": 1}).filter(lambda row: row["number"] > 6)
    order = list(shuffled["number"])
    monkeypatch.delattr(datasets.Image, "decode_example")
    assert_rows(read(dataset.select([7, 2, 2])), [7, 2, 2])
    assert_rows(read(shuffled), order)
    assert_rows(read(mapped), [7, 8, 9])


def test_a_column_of_paths_cast_to_images(tmp_path, datasets):
    write(tmp_path, {"0.png": png(0)})
    paths = datasets.Dataset.from_dict({"picture": [str(tmp_path / "0.png")], "caption": [["one", "two"]]})
    for each in (paths, paths.cast_column("picture", datasets.Image())):
        assert [
            (row["text"], (hwc(row["image"]) == photo(0)).all()) for row in rows(read(each).train_dataloader())
        ] == [("one", True), ("two", True)]


def test_with_transform_runs_the_users_code(dataset):
    def apply(batch):
        return {
            "pixel_values": [v2.PILToTensor()(image)[:, :4, :4] for image in batch["image"]],
            "label": batch["label"],
        }

    module = HuggingFaceDataModule(dataset.with_transform(apply), shuffle=False, val_split=2, batch_size=8)
    batch = next(iter(module.train_dataloader()))
    assert (batch["image"].shape, batch["image"].dtype, module.classes) == ((8, 3, 4, 4), torch.uint8, NAMES)
    assert batch["label"].tolist() == [int(id[6:]) % 2 for id in batch["id"]]


def test_a_saved_dict_keeps_its_splits_and_a_secret_test_set(dataset, datasets):
    hidden = dataset.select([0]).map(lambda row: {"label": -1})
    datasets.DatasetDict(train=dataset, validation=dataset.select([1]), test=hidden).save_to_disk("saved")
    module = read("saved", val_split=None)
    assert_rows(module, range(10))
    assert column(module, "label", "val") == [1]
    assert "label" not in module.first_batch("predict")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_local_clone_of_a_hub_repository(dataset, tmp_path, streaming):
    dataset.to_parquet(tmp_path / "clone/data/train-00000-of-00001.parquet")
    assert_rows(read("clone", streaming=streaming), range(10))


@pytest.mark.parametrize("streaming", [False, True])
def test_an_imagefolder_with_metadata_and_a_webdataset(tmp_path, streaming):
    write(
        tmp_path / "folder",
        {"0.png": png(0), "1.png": png(1), "metadata.csv": "file_name,text\n0.png,zero\n1.png,one\n"},
    )
    tar(tmp_path / "shards/train.tar", {"0.png": png(0), "0.txt": "zero", "1.png": png(1), "1.txt": "one"})
    for module in (
        read("imagefolder", load_options={"data_dir": "folder"}, streaming=streaming),
        read("shards", streaming=streaming),
    ):
        seen = rows(module.train_dataloader())
        assert [(row["text"], (hwc(row["image"]) == photo(n)).all()) for n, row in enumerate(seen)] == [
            ("zero", True),
            ("one", True),
        ]


def test_class_folders(tmp_path):
    module = read(class_folders(tmp_path / "folder", 6))
    assert (column(module, "label"), module.classes) == ([0, 0, 1, 1, 2, 2], ["a", "b", "c"])


def test_a_picture_that_the_library_passes_over_is_reported(tmp_path):
    root = write(class_folders(tmp_path / "folder", 6), {"a/odd.Jpg": png(0)})
    with pytest.raises(DataError, match=r"odd\.Jpg.*passes over"):
        read(root).setup()


def test_paths_start_from_the_datasets_folder(tmp_path):
    write(tmp_path / "set", {"train.jsonl": '{"image": "0.pic", "text": "x"}\n', "0.pic": png(0)})
    assert (hwc(read("set").first_batch()["image"][0]) == photo(0)).all()


def test_a_stream_shuffles_and_resumes_exactly(dataset):
    def streamed():
        return HuggingFaceDataModule(dataset.to_iterable_dataset(3), image_size=8, batch_size=3, shuffle_buffer=4)

    whole = fit(streamed(), max_epochs=2, callbacks=[SaveAfter(2, "saved.ckpt")])
    assert len(set(whole.ids()[:10])) == 10
    assert fit(streamed(), "saved.ckpt", max_epochs=2).seen["train"] == whole.seen["train"][2:]
    with pytest.raises(OptionError, match="stream cannot be split"):
        streamed().with_options(val_split=0.2).setup()


def test_shuffling_a_stream_keeps_its_rows(dataset, datasets):
    stream = dataset.to_iterable_dataset(5)
    for rest in (
        stream.filter(lambda row, index: index >= 4, with_indices=True),
        datasets.concatenate_datasets([stream.skip(4), stream.take(0)]),
    ):
        loader = HuggingFaceDataModule(rest, image_size=8, num_workers=0).train_dataloader()
        assert [sorted(int(row["number"]) for row in rows(loader)) for _ in range(3)] == [list(range(4, 10))] * 3


def test_the_shards_of_a_plain_stream_change_places(dataset):
    loader = HuggingFaceDataModule(dataset.to_iterable_dataset(10), image_size=8, shuffle_buffer=1).train_dataloader()
    assert any(int(rows(loader)[0]["number"]) > 1 for _ in range(5))


def test_a_stream_in_torch_format_and_one_for_regression(dataset):
    assert_rows(read(dataset.to_iterable_dataset().with_format("torch")), range(10))
    module = read(
        dataset.remove_columns("label").to_iterable_dataset(), columns={"label": "number"}, label_type="regression"
    )
    assert module.first_batch()["label"].dtype == torch.float32


def test_rows_of_one_image_stay_together_under_a_transform(dataset):
    twice = dataset.select([*range(10)] * 2)
    plain, transformed = (read(each, val_split=6).tables["val"] for each in (twice, twice.with_transform(dict)))
    assert plain.take("id") == transformed.take("id")
    assert len(set(twice.select(transformed.rows)["number"])) == 3


SCRIPT = """
import pathlib
import datasets

class Circles(datasets.GeneratorBasedBuilder):
    def _info(self):
        features = {"image": datasets.Image(), "conditioning_image": datasets.Image(), "text": datasets.Value("string")}
        return datasets.DatasetInfo(features=datasets.Features(features))

    def _split_generators(self, manager):
        return [datasets.SplitGenerator("train", {"folder": manager.download("images")})]

    def _generate_examples(self, folder):
        for path in sorted(pathlib.Path(folder).iterdir()):
            picture = {"path": str(path), "bytes": path.read_bytes()}
            yield path.stem, {"image": picture, "conditioning_image": picture, "text": path.stem}
"""


def test_a_builder_script_runs_only_when_named_and_sees_new_data(tmp_path):
    write(tmp_path / "circles", {"circles.py": SCRIPT, "images/a.png": png(0)})
    assert column(read("circles/circles.py"), "text") == ["a"]
    write(tmp_path / "circles", {"images/b.png": png(1)})
    assert column(read("circles/circles.py"), "text") == ["a", "b"]
    write(tmp_path / "circles", {"circles.py": "open('ran', 'w')"})
    with pytest.raises(DataError, match="circles"):
        ids(read("circles").train_dataloader())
    assert not (tmp_path / "ran").exists()


def test_a_hub_name_that_cannot_be_reached_is_explained():
    with pytest.raises(DataError, match="Cannot load the dataset 'someone/something'"):
        read("someone/something").prepare_data()


def test_class_labels_keep_their_meaning(dataset, datasets):
    assert column(read(dataset.with_transform(lambda batch: batch), classes=NAMES[::-1]), "label")[:2] == [1, 0]
    assert column(read(dataset.select([1]), classes=["ant"]), "label") == [0]
    assert column(
        read(dataset.select([0, 1]).map(lambda row: {"label": row["label"] or -1}), on_error="skip"), "label"
    ) == [1]
    features = datasets.Features({"image": datasets.Image(), "labels": [datasets.ClassLabel(names=["2", "1", "0"])]})
    assert column(read(datasets.Dataset.from_dict({"image": [photo(0)], "labels": [[0, 1]]}, features)), "label") == [
        [1, 1, 0]
    ]


def test_images_kept_as_arrays_get_the_recipe(datasets):
    features = datasets.Features({"image": datasets.Array3D((30, 40, 3), "uint8")})
    stored = datasets.Dataset.from_dict({"image": [np.asarray(photo(0))]}, features)
    assert HuggingFaceDataModule(stored, image_size=8).first_batch()["image"].shape == (1, 3, 8, 8)


def test_a_split_that_would_go_unused():
    import datasets

    one = datasets.Dataset.from_dict({"image": [photo(0)]})
    module = HuggingFaceDataModule(datasets.DatasetDict(train=one, extra=one))
    with pytest.raises(OptionError, match=r"""extra' would go unused.*splits=\{"train": "train"\}"""):
        module.setup()
    assert len(module.with_options(splits={"train": "train"}).train_dataset) == 1


def test_captions_that_the_library_has_made_numbers_of(tmp_path):
    write(tmp_path / "data", {"0.jpg": jpeg(0), "metadata.csv": "file_name,text\n0.jpg,007\n"})
    with pytest.raises(DataError, match="ManifestDataModule"):
        HuggingFaceDataModule("imagefolder", load_options={"data_dir": str(tmp_path / "data")}).setup()


def test_naming_the_validation_split_keeps_training():
    import datasets

    one = datasets.Dataset.from_dict({"image": [photo(0)]})
    module = HuggingFaceDataModule(datasets.DatasetDict(train=one, matched=one), splits={"val": "matched"})
    assert module.tables.keys() == {"train", "val", "predict"}
