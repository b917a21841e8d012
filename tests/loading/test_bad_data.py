import errno
import logging
import resource

import pytest
import torch
from torchvision.transforms import v2

from datamodules import DataError
from tests.data import TO_FLOAT, class_folders, folder, ids, jpeg, pixels, write
from tests.training import fit, on_ranks


def refuses_wide(image):
    if image.width > 100:
        raise ValueError("too wide for me")
    return image


def refuses_sample(sample):
    if sample["id"] == "b/004.jpg":
        raise KeyError("not this one")
    return sample


FAULTS = {
    "reading": (lambda file: file.unlink() or file.symlink_to("nowhere"), {}, "No such file"),
    "decoding": (lambda file: file.write_bytes(jpeg(0)[:700]), {}, "truncated"),
    "the kernel": (
        lambda file: file.write_bytes(jpeg(0, (9, 9))),
        {"train_transform": [v2.RandomCrop(16), *TO_FLOAT]},
        "smaller than its RandomCrop",
    ),
    "a transform": (
        lambda file: file.write_bytes(jpeg(0, (120, 9))),
        {"train_transform": [refuses_wide, v2.Resize((8, 8)), *TO_FLOAT]},
        "ValueError: too wide",
    ),
    "sample_transform": (lambda file: None, {"sample_transform": refuses_sample}, "not this one"),
}


@pytest.fixture(params=FAULTS)
def fault(request, tmp_path):
    spoil, options, cause = FAULTS[request.param]
    spoil(class_folders(tmp_path, 14) / "b/004.jpg")
    return options, cause


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_file_the_cause_and_the_remedy(tmp_path, fault, workers):
    options, cause = fault
    with pytest.raises(DataError, match=f'b/004.jpg: .*{cause}.*on_error="skip"'):
        ids(folder(tmp_path, num_workers=workers, **options).train_dataloader())


def test_training_replaces_a_bad_sample_the_same_way_every_time(tmp_path, fault):
    options, cause = fault
    first = folder(tmp_path, on_error="skip", num_workers=0, cache=False, **options)
    loaders = first.train_dataloader(), folder(tmp_path, on_error="skip", batch_size=3, **options).train_dataloader()
    for _ in range(2):
        seen = pixels(loaders[0])
        assert seen == pixels(loaders[1])
        assert (len(seen), len(dict(seen))) == (14, 13)
    assert list(first.skipped) == ["b/004.jpg"]
    assert cause in first.skipped["b/004.jpg"]


def test_a_replacement_comes_from_what_the_sampler_draws(tmp_path):
    write(class_folders(tmp_path, 12), {"a/000.jpg": b""})
    assert {id[0] for id in ids(folder(tmp_path, on_error="skip", sample_weights=[1, 0, 0]).train_dataloader())} == {
        "a"
    }


def test_evaluation_shortens_its_batches_and_the_skipped_are_listed_at_the_end(tmp_path, caplog):
    class_folders(tmp_path / "train", 4, "a")
    write(class_folders(tmp_path / "val", 6, "a"), dict.fromkeys(["a/000.jpg", "a/002.jpg", "a/003.jpg"], b"bad"))
    with caplog.at_level(logging.WARNING):
        model = fit(folder(tmp_path, val_split=None, batch_size=2, on_error="skip"), max_epochs=1)
    assert [[id[-7:-4] for id, _ in batch] for batch in model.seen["val"]] == [["001"], ["004", "005"]]
    assert caplog.messages[-1].startswith("Skipped 3 bad samples")
    assert "val/a/003.jpg" in caplog.messages[-1]


def picky_collate(samples):
    if any(sample["id"].endswith("004.jpg") for sample in samples):
        raise RuntimeError("no fours")
    return torch.utils.data.default_collate(samples)


def test_a_failing_collate_function(tmp_path):
    class_folders(tmp_path, 16)
    with pytest.raises(DataError, match=r"collating.*004.jpg.*no fours"):
        ids(folder(tmp_path, collate_fn=picky_collate).train_dataloader())
    module = folder(tmp_path, collate_fn=picky_collate, on_error="skip")
    assert [len(batch["id"]) for batch in module.train_dataloader()] == [4] * 4
    assert len(ids(module.predict_dataloader())) == 12


@pytest.mark.parametrize("split", ["train", "predict"])
def test_a_hundred_failures_in_a_row_stop_the_job(tmp_path, split):
    module = folder(write(tmp_path, {f"a/{n}.jpg": b"bad" for n in range(120)}), on_error="skip")
    with pytest.raises(DataError, match="100 samples in a row"):
        ids(module.dataloader(split))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.EIO, "Input/output error"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_of_the_machine_is_not_skipped(tmp_path, error, workers):
    def fails(image):
        raise ValueError("as a library would wrap it") from error

    module = folder(class_folders(tmp_path, 4), on_error="skip", num_workers=workers, train_transform=fails)
    with pytest.raises(DataError, match="not the sample's"):
        ids(module.train_dataloader())
    assert not module.skipped


def _without_descriptors(root):
    module = folder(root, on_error="skip", num_workers=0, cache=False)
    ids(loader := module.predict_dataloader())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        return ids(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_running_out_of_descriptors_is_not_skipped(tmp_path):
    (error,) = on_ranks(1, _without_descriptors, class_folders(tmp_path, 4))
    assert "Too many open files. The fault is the machine's" in str(error)


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
def test_an_evaluation_in_which_every_sample_fails(tmp_path, ranks):
    write(tmp_path, {f"a/{n}.jpg": b"nothing" for n in range(6)})
    with pytest.raises(DataError, match="Every sample of predict has failed"):
        ids(folder(tmp_path, on_error="skip", **ranks).predict_dataloader())
