"""Real detectors take the batches as they are, and predictions go back to COCO's own terms."""

import json

import lightning
import pytest
import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_convert

from datamodules import PredictionWriter
from tests.app.running import command
from tests.objects.scenes import coco, module, samples
from tests.training import on_ranks, succeeded, trainer


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("scenes"))


@pytest.mark.parametrize(("kind", "targets"), [(FasterRCNN, []), (MaskRCNN, ["masks"]), (KeypointRCNN, ["keypoints"])])
def test_torchvisions_detectors(scenes, kind, targets):
    data, backbone = module(scenes, as_tuple="auto", targets=targets, batch_size=4), torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    small = {"min_size": 64, "box_batch_size_per_image": 4, "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 1)}
    more = {"num_keypoints": 3} if kind is KeypointRCNN else {}
    model = kind(backbone, data.num_classes, rpn_anchor_generator=AnchorGenerator([[24]], [[1.0]]), **small, **more)
    losses = model(*data.first_batch())
    assert (len(losses), all(each.isfinite() for each in losses.values())) == (4 + len(targets), True)
    image, target = data.dataset("train")[0]
    assert (image.ndim, list(target)) == (3, ["boxes", "labels", *targets])


def test_detr(scenes):
    data = module(scenes, as_tuple="auto", target_format="detr", batch_size=2, val_split=2)
    batch, plain = data.first_batch("val"), samples(module(scenes, val_split=2), "val")
    annotations = [
        {
            "image_id": 0,
            "annotations": [
                {"bbox": box, "category_id": label - 1, "area": 1}
                for box, label in zip(
                    box_convert(each["boxes"], "xyxy", "xywh").tolist(), each["labels"].tolist(), strict=True
                )
            ],
        }
        for each in plain
    ]
    processor = transformers.DetrImageProcessor()
    for ours, each, annotation, mask in zip(batch["labels"], plain, annotations, batch["pixel_mask"], strict=True):
        theirs = processor((each["image"] * 255).round().byte(), annotation, return_tensors="pt")
        (other,) = theirs["labels"]
        assert torch.allclose(ours["boxes"], torch.as_tensor(other["boxes"]), atol=1e-5)
        assert (ours["class_labels"].tolist(), mask.sum()) == (other["class_labels"].tolist(), ours["size"].prod())
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, num_labels=data.num_classes, **sizes)
    )
    assert model(**data.first_batch(image_size=64)).loss.isfinite()


def test_yolos_form(scenes):
    data = module(scenes, target_format="yolo", image_size=(64, 96), targets=["masks", "keypoints"])
    batch, plain = next(iter(data.dataloader("train", augment=False))), samples(module(scenes, image_size=(64, 96)))[:5]
    assert (batch["img"].dtype, batch["img"].shape, data.classes) == (
        torch.uint8,
        (5, 3, 64, 96),
        ["red", "green", "blue"],
    )
    for slot, each in enumerate(plain):
        own = batch["batch_idx"] == slot
        assert torch.allclose(
            box_convert(batch["bboxes"][own], "cxcywh", "xyxy") * torch.tensor([96, 64] * 2), each["boxes"], atol=1e-3
        )
        assert torch.equal(batch["cls"][own, 0], each["labels"] - 1)
    assert (batch["masks"].shape, batch["keypoints"][..., :2].max() <= 1) == ((len(batch["cls"]), 64, 96), True)


class Oracle(lightning.LightningModule):
    def predict_step(self, batch):
        names = "boxes", "labels", "masks", "keypoints"
        return [
            {**dict(zip(names, each, strict=True)), "scores": torch.ones(len(each[0]))}
            for each in zip(*map(batch.get, names), strict=True)
        ]


def _predict(data, path):
    trainer(callbacks=[PredictionWriter(path)]).predict(Oracle(), data, return_predictions=False)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_truth_as_predictions_scores_one(scenes, tmp_path, ranks):
    data, path = module(scenes, image_size=(400, 480), targets=["masks", "keypoints"]), tmp_path / "results.json"
    succeeded(on_ranks(ranks, _predict, data, path)) if ranks > 1 else _predict(data, path)
    truth = COCO(scenes)
    assert len(json.loads(path.read_text())) == len(truth.anns)
    for kind in ("bbox", "segm", "keypoints"):
        scoring = COCOeval(truth, truth.loadRes(str(path)), kind)
        scoring.params.kpt_oks_sigmas = torch.full((3,), 0.03).numpy()
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
        assert scoring.stats[0] == pytest.approx(1, abs=0.05 if kind == "segm" else 1e-6)


def test_the_reference_detector_trains_scores_and_predicts(scenes, tmp_path):
    data = ["data=detection", f"data.train={scenes}", "data.val_split=4"]
    assert command("train", *data, "trainer.max_epochs=1", "+model.size=48", "output_dir=run") == 0
    assert 0 <= json.loads((tmp_path / "run/metrics.json").read_text())["val/map"] <= 1
    assert command("train", *data, "task=predict", "ckpt_path=run/checkpoints/last.ckpt", "output_dir=out") == 0
    assert {each["category_id"] for each in json.loads((tmp_path / "out/predictions.json").read_text())} <= {3, 7, 90}


def test_a_preview_draws_the_objects(scenes):
    plain, more = (module(scenes, targets=each).preview(count=2) for each in ([], ["masks", "keypoints"]))
    assert plain.size == more.size
    assert plain != more
