"""What only a GPU can show: `pytest -m cuda`."""

from dataclasses import dataclass

import pytest
import torch
from torchvision import tv_tensors

import datamodules as dms
from tests.data import class_folders, folder
from tests.objects.scenes import coco
from tests.training import Recorder, SaveAfter, fit, on_ranks, succeeded

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

PLACES = {"in the caller": (40, 0), "on threads": (40, 2), "in processes": (300, 2)}


@pytest.fixture(params=PLACES)
def module(request, tmp_path):
    count, workers = PLACES[request.param]
    return folder(class_folders(tmp_path / "data", count), image_size=96, num_workers=workers, pin_memory=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_batches_are_pinned(module, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for batch in module.with_options(channels_last=channels_last).train_dataloader():
        assert (batch["image"].is_pinned(), batch["label"].is_pinned()) == (True, True)
        assert batch["image"].is_contiguous(memory_format=layout)


def test_memory_is_not_reused_while_a_copy_from_it_is_in_flight(module):
    expected = [batch["image"] for batch in module.with_options(pin_memory=False).train_dataloader()]
    copies = []
    for batch in module.train_dataloader():
        torch.cuda._sleep(20_000_000)  # so the copy waits in its stream, long after the batch is dropped
        copies.append(batch["image"].to("cuda", non_blocking=True))
    assert torch.equal(torch.cat(copies).cpu(), torch.cat(expected))


def test_normalising_on_the_device_gives_the_same_values(module):
    on_device = module.with_options(normalize_on_device=True).train_dataloader()
    for ours, expected in zip(on_device, module.train_dataloader(), strict=True):
        assert ours["image"].is_cuda
        torch.testing.assert_close(ours["image"].cpu(), expected["image"])


class OwnBatch:
    def __init__(self, samples):
        self.images = torch.stack([each["image"] for each in samples])

    def pin_memory(self):
        self.images = self.images.pin_memory()
        return self


@dataclass(frozen=True)
class Record:
    images: torch.Tensor


def as_record(samples):
    return Record(OwnBatch(samples).images)


@pytest.mark.parametrize("collate", [OwnBatch, as_record])
def test_a_batch_of_the_users_own_type_is_pinned(module, collate):
    assert all(batch.images.is_pinned() for batch in module.with_options(collate_fn=collate).train_dataloader())


def test_pinned_boxes_are_still_boxes(tmp_path):
    coco(tmp_path / "scenes")
    images, targets = next(iter(dms.DetectionDataModule("scenes", pin_memory=True).train_dataloader()))
    boxes = max((each["boxes"] for each in targets), key=len)
    assert (type(boxes), boxes.is_pinned(), images[0].is_pinned()) == (tv_tensors.BoundingBoxes, True, True)


class OnDevice(Recorder):
    def _scores(self, stage, batch):
        self.seen[stage].append(list(batch["id"]))
        self.seen["backend"] = torch.distributed.get_backend()
        return batch["image"].mean((2, 3)) @ self.weight


def _fit_and_resume(root):
    options = {"accelerator": "cuda", "strategy": "ddp", "devices": 1, "max_epochs": 2}
    whole = fit(folder(root, val_split=20), model=OnDevice(), callbacks=[SaveAfter(9, "saved.ckpt")], **options).seen
    rest = fit(folder(root, val_split=20), "saved.ckpt", OnDevice(), **options).seen
    return whole["backend"], rest["train"] == whole["train"][9:], len(whole["train"])


def test_nccl_on_one_device(tmp_path):
    assert succeeded(on_ranks(1, _fit_and_resume, class_folders(tmp_path / "data", 300))) == [("nccl", True, 140)]
