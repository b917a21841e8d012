"""Boxes, masks and keypoints stay on their objects, and move as torchvision moves them."""

import albumentations
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from datamodules import Letterbox, Mosaic, OptionError, Views
from datamodules.collate import CenterCrop
from datamodules.kernel.boxes import crop_by_boxes
from tests.data import class_folders, encode, folder, photo, pixels, write
from tests.objects.scenes import COUNT, coco, module, samples
from tests.training import SaveAfter, fit

EVERYTHING = ["masks", "keypoints"]
BILINEAR = InterpolationMode.BILINEAR


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("scenes"))


def transformed(scenes, steps, **options):
    steps = steps if isinstance(steps, albumentations.Compose) else [*steps, v2.ToImage()]
    return samples(module(scenes, train_transform=steps, targets=EVERYTHING, **options), augment=True)


def assert_on_their_objects(sample, every_object=True):
    """To within the pixels that resizing blurs."""
    image = sample["image"].numpy()
    assert tuple(sample["boxes"].canvas_size) == image.shape[1:] == sample["masks"].shape[1:]
    boxed, masked = np.zeros_like(image, bool), np.zeros_like(image, bool)
    for box, label, mask, points in zip(
        sample["boxes"].tolist(), sample["labels"] - 1, sample["masks"].numpy(), sample["keypoints"], strict=True
    ):
        assert 0 <= box[0] < box[2] <= image.shape[2]
        assert 0 <= box[1] < box[3] <= image.shape[1]
        boxed[label, int(box[1]) : int(np.ceil(box[3])), int(box[0]) : int(np.ceil(box[2]))] = True
        masked[label] |= mask.astype(bool)
        near_paint = ndimage.distance_transform_edt(image[label] < 40)
        assert all(
            near_paint[min(int(y), image.shape[1] - 1), min(int(x), image.shape[2] - 1)] < 9
            for x, y, seen in points
            if seen and image[label].max() > 200
        )
        if points[:, 2].all():  # in a mirror too, the left foot is on the left of the one who faces up
            (ax, ay), (bx, by) = (points[1:, :2] - points[0, :2]).tolist()
            assert ax * by - ay * bx < 0
    for painted, in_boxes, in_masks in zip(image > 200, boxed, masked, strict=True):
        core = ndimage.binary_erosion(painted, iterations=3)
        assert not every_object or not (core & ~(in_boxes & in_masks)).any()
    assert not any(
        (ndimage.binary_erosion(mask, iterations=4) & (plane < 100)).any()
        for mask, plane in zip(masked, image, strict=True)
    )


STEPS = [
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
    v2.RandomResizedCrop(64, (0.4, 1)),
    v2.RandomCrop(56, pad_if_needed=True),
    v2.CenterCrop(80),
    v2.Pad((3, 9, 0, 5)),
    v2.Resize((70, 90)),
    v2.Resize(None, max_size=88),
    v2.ScaleJitter((80, 80), (0.8, 1.3)),
    v2.RandomZoomOut(side_range=(1, 1.5)),
    v2.RandomRotation(40, BILINEAR),
    v2.RandomRotation(40, expand=True),
    v2.RandomAffine(10, (0.2, 0.2), (0.8, 1.2), 10),
    v2.RandomAffine(0, (0.2, 0.2), (0.7, 1.3), interpolation=BILINEAR),
    v2.RandomPerspective(0.3, 1),
    v2.RandomApply([v2.RandomRotation((90, 90)), v2.RandomHorizontalFlip()]),
    v2.RandomChoice([v2.Resize(60), v2.RandomCrop(50, pad_if_needed=True)]),
    v2.GaussianBlur(3, 0.2),
    v2.ClampBoundingBoxes(),
    Letterbox((72, 100), fill=0),
]
PICKY = [v2.RandomIoUCrop(0.5), v2.RandomApply([v2.RandomIoUCrop(0.5)], 0.8), v2.SanitizeBoundingBoxes(8)]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(STEPS + PICKY), min_size=1, max_size=3), st.booleans(), st.booleans(), st.integers(0, 99)
)
def test_painted_objects_stay_inside_their_boxes(scenes, steps, fuse, mosaic, seed):
    for sample in transformed(scenes, [Mosaic(80, fill=0)] * mosaic + steps, fuse=fuse, seed=seed, subset=4):
        assert_on_their_objects(sample, every_object=not any(each in PICKY for each in steps))


@pytest.mark.parametrize("boxes", [None, albumentations.BboxParams("coco", label_fields=["category"])])
def test_under_albumentations(scenes, boxes):
    steps = [
        albumentations.HorizontalFlip(),
        albumentations.Affine(rotate=(-20, 20), p=1),
        albumentations.BBoxSafeRandomCrop(),
    ]
    seen = transformed(scenes, albumentations.Compose(steps, boxes))
    assert sum(len(each["boxes"]) for each in seen) > COUNT
    for sample in seen:
        assert_on_their_objects(sample)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((50, 130)), v2.RandomHorizontalFlip(1), v2.CenterCrop((70, 90))],
        [v2.Pad((3, 9, 0, 5)), v2.RandomVerticalFlip(1), v2.Resize(100)],
        [v2.RandomAffine((20, 20), scale=(0.8, 0.8), shear=(5, 5, -8, -8))],
        [v2.RandomHorizontalFlip(1), v2.RandomAffine(0, None, (1.4, 1.4), interpolation=BILINEAR)],
        [v2.RandomRotation((-30, -30), center=(30, 20)), v2.Resize(None, max_size=70)],
        [Letterbox(120), v2.SanitizeBoundingBoxes(30, labels_getter=lambda sample: sample["kept"])],
    ],
)
def test_fused_steps_agree_with_torchvision(scenes, steps):
    data = module(scenes, train_transform=[*steps, v2.ToImage()], targets=EVERYTHING, keypoint_names=list("abc"))
    assert data.train_dataloader().path.startswith("fused")
    for plain, ours in zip(transformed(scenes, []), samples(data, augment=True), strict=True):
        points = tv_tensors.KeyPoints(plain["keypoints"][..., :2], canvas_size=plain["boxes"].canvas_size)
        given = {
            "image": v2.functional.to_pil_image(plain["image"]),
            "boxes": plain["boxes"],
            "masks": plain["masks"],
            "points": points,
        }
        theirs = v2.Compose(steps)({**given, "kept": torch.arange(len(points))})
        kept = (theirs["boxes"][:, 2:] > theirs["boxes"][:, :2]).all(1)
        assert torch.allclose(ours["boxes"], theirs["boxes"][kept], atol=1e-3)
        seen = ours["keypoints"][..., 2] > 0
        assert torch.allclose(
            ours["keypoints"][..., :2][seen], theirs["points"][theirs["kept"]][kept][seen].clamp(0), atol=1e-3
        )
        for mask, other in zip(ours["masks"].numpy(), theirs["masks"][kept].numpy(), strict=True):
            assert not ndimage.binary_erosion(mask != other, np.ones((3, 3))).any()


def test_crops_by_boxes_are_distributed_as_torchvisions():
    boxes = tv_tensors.BoundingBoxes([[10.0, 10, 60, 50], [70, 5, 95, 30]], format="XYXY", canvas_size=(60, 100))
    step, image = v2.RandomIoUCrop(), torch.zeros(3, 60, 100)
    torch.manual_seed(0)
    theirs = np.array(
        [
            [each.get(key, 0) for key in ("top", "left", "height", "width")]
            for each in (step.make_params([image, boxes]) for _ in range(500))
        ]
    )
    arguments = np.array([0.3, 1, 0.5, 2, 40, 1, *step.options])
    ours = np.array(
        [crop_by_boxes(boxes.double().numpy(), 60, 100, arguments, 1, np.uint64(seed)) for seed in range(4000)]
    )
    assert min(stats.ks_2samp(ours[:, at], theirs[:, at]).pvalue for at in range(4)) > 0.01


@pytest.mark.parametrize(
    "steps", [[Letterbox(48)], [Mosaic(32), v2.CenterCrop(40)], [v2.RandomIoUCrop(), v2.Resize((16, 16))]]
)
def test_the_cache_and_a_reduced_decode_change_no_box(tmp_path, scenes, steps):
    """The same scenes, eight times as large."""
    plain = samples(module(scenes))
    files = {}
    for n, each in enumerate(plain):
        image, (height, width) = v2.functional.to_pil_image(each["image"]), each["image"].shape[1:]
        image.resize((8 * width, 8 * height)).save(tmp_path / f"{n}.jpg", quality=95)
        boxes = v2.functional.convert_bounding_box_format(each["boxes"], new_format="CXCYWH") / torch.tensor(
            [width, height] * 2
        )
        files[f"{n}.txt"] = "".join(
            f"{label - 1} {' '.join(map(str, box))}\n"
            for label, box in zip(each["labels"].tolist(), boxes.tolist(), strict=True)
        )
    write(tmp_path, files)
    loaders = [
        module(tmp_path, train_transform=[*steps, v2.ToImage()], cache=each).train_dataloader()
        for each in (False, "auto")
    ]
    for _ in range(2):
        for first, second in zip(*loaders, strict=True):
            assert all(
                torch.equal(a, b) for name in ("image", "boxes") for a, b in zip(first[name], second[name], strict=True)
            )
            for image, boxes, labels in zip(first["image"], first["boxes"], first["labels"], strict=True):
                for (x0, y0, x1, y1), label in zip(boxes.tolist(), labels, strict=True):
                    assert (
                        min(x1 - x0, y1 - y0) < 8 or image[label - 1, int(y0) : int(y1), int(x0) : int(x1)].max() > 128
                    )


def test_mosaic_joins_training_samples_until_its_epoch(scenes):
    data = module(scenes, train_transform=[Mosaic(64, until_epoch=2), v2.CenterCrop(64), v2.ToImage()], val_split=4)
    loader, plain = data.train_dataloader(), samples(data)
    epochs = [[image for batch in loader for image in batch["image"]] for _ in range(3)]
    assert [all(torch.equal(a, b["image"]) for a, b in zip(each, plain, strict=True)) for each in epochs] == [
        False,
        False,
        True,
    ]
    alone = module(scenes, train_transform=[Mosaic(64), v2.ToImage()], subset=[3])  # an empty scene, and no other
    assert len(samples(alone, augment=True)[0]["boxes"]) == 0


@pytest.mark.parametrize("after", [[], [v2.RandomCrop(40)], [v2.RandomResizedCrop(50)], [v2.RandomRotation(20)]])
def test_mosaic_decodes_only_what_shows_to_the_pixels_of_whole_tiles(tmp_path, after):
    sizes = [(400, 300), (96, 64), (50, 70), (1700, 1300)]
    write(tmp_path, {f"a/{number}.jpg": encode(photo(number, size), "JPEG") for number, size in enumerate(sizes)})
    parts, whole = (
        folder(tmp_path, train_transform=[Mosaic(96, p=0.8), *after, v2.ToImage()], cache=cache).train_dataloader()
        for cache in (False, "auto")
    )
    for _ in range(6):
        assert pixels(parts) == pixels(whole)


def test_mosaic_resumes_exactly(scenes):
    def data():
        return module(
            scenes, train_transform=[Mosaic(32, until_epoch=1), v2.ToImage()], shuffle=True, batch_size=3, num_workers=2
        )

    whole = fit(data(), max_epochs=2, callbacks=[SaveAfter(2, "saved.ckpt")])
    assert fit(data(), "saved.ckpt", max_epochs=2).seen["train"] == whole.seen["train"][2:]


@pytest.mark.parametrize("options", [{}, {"image_size": 48}, {"buckets": [(48, 64), (48, 48)]}])
def test_the_default_recipe_augments_and_evaluation_keeps_every_object(scenes, options):
    data, whole = module(scenes, targets=EVERYTHING, **options), {each["id"]: each for each in samples(module(scenes))}
    scored = {each["id"]: each for each in samples(data)}
    assert any(not torch.equal(each["image"], scored[each["id"]]["image"]) for each in samples(data, augment=True))
    for id, each in scored.items():
        corners = torch.nn.functional.pad(each["boxes"].view(-1, 2), (0, 1), value=1) @ each["to_original"].T
        assert torch.allclose(corners[:, :2].reshape(-1, 4), whole[id]["boxes"], atol=1e-3)
        assert 0 <= each["image"].min() <= each["image"].max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_transform": [v2.RandAugment()]}, "misalign"),
        ({"train_transform": [lambda image: image]}, "train_sample_transform"),
        ({"train_transform": [v2.Pad(4, padding_mode="reflect")]}, "mirror"),
        ({"train_transform": [v2.Resize(8), Mosaic(8)]}, "first step"),
        ({"train_transform": [v2.ConvertBoundingBoxFormat("XYWH")]}, "target_format"),
        ({"train_transform": Views(v2.ToImage(), v2.ToImage())}, "Views"),
        ({"collate_fn": CenterCrop()}, "collation"),
        ({"targets": "masks"}, "a list"),
        ({"keypoint_names": ["one"]}, "objects have 3"),
    ],
)
def test_what_would_leave_objects_behind_is_refused(scenes, options, message):
    with pytest.raises(OptionError, match=message):
        module(scenes, **options).first_batch()


@pytest.mark.parametrize("options", [{"train_transform": v2.RandomIoUCrop()}, {"target_format": "yolo"}])
def test_what_needs_boxes_is_refused_without_them(tmp_path, options):
    with pytest.raises(OptionError, match="boxes"):
        folder(class_folders(tmp_path, 3), **options).first_batch()
