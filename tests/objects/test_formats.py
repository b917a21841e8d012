"""Each format and export gives the same objects, and bad annotations name their file and record."""

import json
import shutil

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from datamodules import (
    DataError,
    HuggingFaceDataModule,
    ManifestDataModule,
    MixedDataModule,
    OptionError,
    WebDatasetDataModule,
    tools,
)
from datamodules.sources.objects import coco as coco_reader
from datamodules.sources.objects import label_files
from tests.data import encode, tar, write
from tests.objects.scenes import (
    CLASSES,
    COUNT,
    assert_scenes,
    coco,
    coco_document,
    module,
    pictures,
    samples,
    scene,
    voc_xml,
    yolo_lines,
)

TRAIN, VAL = range(8), range(8, COUNT)
SPLITS = {"train": TRAIN, "valid": VAL}
NAMES = "\n".join(CLASSES)
BY_INDEX = "names: {0: red, 1: green, 2: blue}"
OPTIONS = {"as_tuple": None, "val_split": 0, "num_workers": 0}


def each_split(make):
    return {name: content for split, numbers in SPLITS.items() for name, content in make(split, numbers).items()}


def labels(folder, numbers, form="box"):
    """Of the empty scenes, one has an empty file and the others none."""
    return {f"{folder}/{n}.txt": yolo_lines(n, form) for n in numbers if scene(n)[1] or n == 3}


def xml(folder, numbers):
    return {f"{folder}/{n}.xml": voc_xml(n) for n in numbers}


def roboflow_coco(numbers):
    document = coco_document(numbers)
    own = [{**each, "supercategory": "red"} for each in document["categories"]]
    return json.dumps({**document, "categories": [{"id": 0, "name": "red", "supercategory": "none"}, *own]})


LAYOUTS = {
    "COCO": lambda: each_split(
        lambda split, numbers: (
            pictures(f"{split}2017", numbers)
            | {f"annotations/instances_{split}2017.json": json.dumps(coco_document(numbers))}
            | {f"annotations/captions_{split}2017.json": '{"images": [], "annotations": []}'}
        )
    ),
    "Roboflow's COCO": lambda: each_split(
        lambda split, numbers: pictures(split, numbers) | {f"{split}/_annotations.coco.json": roboflow_coco(numbers)}
    ),
    "CVAT's COCO": lambda: each_split(
        lambda split, numbers: (
            pictures(f"images/{split.title()}", numbers)
            | {f"annotations/instances_{split.title()}.json": json.dumps(coco_document(numbers))}
        )
    ),
    "YOLO": lambda: (
        each_split(lambda split, numbers: pictures(f"images/{split}", numbers) | labels(f"labels/{split}", numbers))
        | {"data.yaml": "path: /gone\ntrain: images/train\nval: [images/valid]\ntest:\n" + BY_INDEX}
    ),
    "YOLO's polygons, without YAML": lambda: (
        each_split(
            lambda split, numbers: pictures(f"images/{split}", numbers) | labels(f"labels/{split}", numbers, "polygon")
        )
        | {"classes.txt": NAMES.replace("\n", "\r\n")}
    ),
    "Roboflow's YOLO": lambda: (
        each_split(lambda split, numbers: pictures(f"{split}/images", numbers) | labels(f"{split}/labels", numbers))
        | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {list(CLASSES)}"}
    ),
    "CVAT's YOLO": lambda: (
        each_split(
            lambda split, numbers: (
                pictures(f"obj_{split}_data", numbers)
                | labels(f"obj_{split}_data", numbers)
                | {f"{split}.txt": "".join(f"data/obj_{split}_data/{n}.png\n" for n in numbers)}
            )
        )
        | {"obj.names": NAMES}
    ),
    "VOC": lambda: (
        pictures("JPEGImages")
        | xml("Annotations", range(COUNT))
        | each_split(lambda split, numbers: {f"ImageSets/Main/{split}.txt": "\n".join(map(str, numbers))})
        | {"ImageSets/Main/red_train.txt": "0 -1"}
    ),
    "Roboflow's VOC": lambda: each_split(lambda split, numbers: pictures(split, numbers) | xml(split, numbers)),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_download_is_read_with_its_splits(tmp_path, layout, zipped):
    root = write(tmp_path / "set", LAYOUTS[layout]())
    data = module(shutil.make_archive("set", "zip", tmp_path, "set") if zipped else root, val_split=None)
    assert_scenes(data, TRAIN)
    assert_scenes(data, VAL, "val")
    assert (data.classes[0], sorted(data.classes[1:])) == ("__background__", sorted(CLASSES))


def test_each_split_may_be_given_and_images_alone_are_for_prediction(tmp_path):
    write(
        tmp_path,
        LAYOUTS["YOLO"]() | pictures("new", [0]) | {"v.json": json.dumps(coco_document(VAL))} | pictures(".", VAL),
    )
    data = module("data.yaml", "v.json", {"own": "images/valid"}, "new", val_split=None, classes=list(CLASSES))
    assert_scenes(data, VAL, "test/own")
    assert_scenes(data, VAL, "val")
    assert [(each["id"], len(each["boxes"])) for each in samples(data, "predict")] == [("0.png", 0)]
    with pytest.raises(DataError, match="predict="):
        module("new").setup()


def test_classes_pick_objects_or_name_numbers(tmp_path):
    data = module(coco(tmp_path), classes=["blue"], target_format="torchvision")
    assert data.classes == ["__background__", "blue"]
    blue = sum(name == "blue" for n in range(COUNT) for name, _, _ in scene(n)[1])
    assert torch.cat([each["labels"] for each in samples(data)]).tolist() == [1] * blue
    root = write(tmp_path / "yolo", pictures("images") | labels("labels", range(COUNT)))
    assert_scenes(module(root, classes=list(CLASSES)), range(COUNT))


def test_masks_and_keypoints_are_those_of_pycocotools(tmp_path):
    document = coco_document(range(COUNT))
    reference = COCO(coco(tmp_path))
    for each, form in zip(document["annotations"][:2], (str, list), strict=True):
        mask = reference.annToMask(each)
        ends = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
        counts = coco_masks.encode(mask)["counts"].decode() if form is str else np.diff(ends, prepend=0).tolist()
        each["segmentation"] = {"size": list(mask.shape), "counts": counts}
    document["annotations"][2]["segmentation"].append([1.3, 1.7, 9.5, 2.1, 4.9, 8.3])
    reference = COCO(coco(tmp_path, document))
    for sample in samples(module(tmp_path, targets=["masks", "keypoints"])):
        own = reference.imgToAnns[int(sample["image_id"])]
        assert sample["masks"].tolist() == [reference.annToMask(each).tolist() for each in own]
        assert sample["keypoints"].flatten(1).tolist() == [each["keypoints"] for each in own]


def test_poses(tmp_path):
    files = pictures("images/train") | labels("labels/train", range(COUNT), "pose")
    write(tmp_path, files | {"data.yaml": f"train: images/train\nnames: {list(CLASSES)}\nkpt_shape: [3, 2]"})
    data = module("data.yaml", targets=["keypoints"])
    assert np.allclose(samples(data)[0]["keypoints"][0], [(*each, 2) for each in scene(0)[1][0][2]], atol=1e-3)
    assert torch.equal(samples(data, augment=True)[1]["image"], samples(data)[1]["image"])  # no flip without its pairs
    with pytest.raises(OptionError, match="has none"):
        data.with_options(targets=["masks"]).train_dataloader()


def test_crowds_and_difficult_objects(tmp_path):
    document = coco_document([0])
    document["annotations"][0]["iscrowd"] = 1
    count = len(scene(0)[1])
    difficult = write(tmp_path / "voc", pictures(".", [0]) | {"0.xml": voc_xml(0, "<difficult>1</difficult>")})
    for place, trained, flags in (
        (coco(tmp_path, document), count - 1, [1] + [0] * (count - 1)),
        (difficult, count, [1] * count),
    ):
        (training,), (scoring,) = (samples(module(place), augment=each) for each in (True, False))
        assert (len(training["boxes"]), "iscrowd" in training, scoring["iscrowd"].tolist()) == (trained, False, flags)


def test_boxes_that_overhang_are_clipped_and_empty_ones_counted(tmp_path):
    document = coco_document([3])
    boxes = [[-5, 10, 20, 500], [4, 4, 0, 9], [900, 0, 5, 5]]
    document["annotations"] = [{"id": n, "image_id": 103, "category_id": 3, "bbox": box} for n, box in enumerate(boxes)]
    data = module(coco(tmp_path, document))
    assert samples(data)[0]["boxes"].tolist() == [[0, 10, 15, 80]]
    report = tools.check(data)
    assert ("1 overhanging and 2 empty" in str(report), report.class_counts["train"]) == (
        True,
        {"red": 1, "green": 0, "blue": 0},
    )


def changed(key, **values):
    document = coco_document(range(2))
    document[key][0] |= values
    return {"set.json": json.dumps(document)} | pictures(".", range(2))


ENTITY = '<!DOCTYPE a [<!ENTITY b "red">]>' + voc_xml(0).replace("<name>red", "<name>&b;")
BAD = {
    "set.json, annotation .*no category with the id 5": changed("annotations", category_id=5),
    "annotation .*no image with the id 5": changed("annotations", image_id=5),
    "annotation .*four numbers": changed("annotations", bbox=[1, 2, 3]),
    "image 100.*side below zero": changed("annotations", bbox=[9, 9, -3, 3]),
    "gone.png .listed in .*set.json": changed("images", file_name="gone.png"),
    "0.png.* is 96×64, but .*set.json says 192×64": changed("images", width=192),
    "0.txt.*pixels, where fractions": pictures(".", range(2)) | labels(".", [1]) | {"0.txt": "0 30 30 10 10"},
    "0.txt, line 2: 3 is no class": pictures(".", range(2))
    | labels(".", [1])
    | {"0.txt": "\n3 .5 .5 .1 .1", "classes.txt": NAMES},
    "0.txt, line 1: its 6 numbers": pictures(".", range(2)) | labels(".", [1]) | {"0.txt": "0 .5 .5 .1 .1 .9"},
    "0.txt has no image": pictures(".", [1]) | labels(".", range(2)),
    "0.xml: it declares entities": pictures(".", range(2)) | xml(".", [1]) | {"0.xml": ENTITY},
    "0.xml: object 1 lacks": pictures(".", range(2)) | xml(".", [1]) | {"0.xml": voc_xml(0).replace("ymax", "top")},
    "0.xml has no image": pictures(".", [1]) | xml(".", range(2)),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_annotation_is_named_or_skipped(tmp_path, message):
    data = module(write(tmp_path, BAD[message]))
    with pytest.raises(DataError, match=message):
        samples(data)
    skipping = data.with_options(on_error="skip")
    assert ("1.png" in [each["id"] for each in samples(skipping)], len(skipping.skipped)) == (True, 1)


def test_fractions_where_pixels_belong_and_two_formats_at_once(tmp_path):
    document = coco_document([0])
    for each in document["annotations"]:
        each["bbox"] = [0.1, 0.2, 0.3, 0.4]
    with pytest.raises(DataError, match="fractions where pixels belong"):
        module(coco(tmp_path, document)).setup()
    with pytest.raises(DataError, match="several forms"):
        module(write(tmp_path, {"data.yaml": "names: [a]"})).setup()


@pytest.mark.parametrize("orientation", [3, 6])
def test_boxes_on_an_image_that_exif_turns(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = scene(0)[0].transpose({3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90}[orientation])
    image = {"0.png": encode(stored, exif=exif)}
    upright = module(write(tmp_path / "yolo", image | labels(".", [0]) | {"classes.txt": NAMES}))
    with pytest.raises(OptionError, match="exif_orientation=True"):
        samples(upright)
    assert_scenes(upright.with_options(exif_orientation=True), [0])
    if orientation == 6:  # where the size that is declared leaves no doubt
        assert_scenes(module(write(tmp_path / "voc", image | xml(".", [0]))), [0])
        on_stored = module(write(tmp_path / "raw", {"0.png": encode(scene(0)[0], exif=exif)} | xml(".", [0])))
        with pytest.raises(DataError, match="exif_orientation=False"):
            samples(on_stored)
        assert_scenes(on_stored.with_options(exif_orientation=False), [0])


@pytest.mark.parametrize("layout", ["COCO", "YOLO", "VOC"])
def test_large_sets_are_indexed_once_and_again_when_they_change(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(coco_reader, "_SMALL", 0)
    monkeypatch.setattr(label_files, "_FEW_FILES", 0)
    files = LAYOUTS[layout]()
    assert_scenes(module(write(tmp_path, files)), TRAIN)
    with monkeypatch.context() as patch:
        patch.delattr("datamodules.sources.objects.annotations.ObjectList.add")
        assert_scenes(module(tmp_path), TRAIN)
    write(tmp_path, {name: each.replace("green", "lime") for name, each in files.items() if isinstance(each, str)})
    assert "lime" in module(tmp_path).classes


def as_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def test_boxes_in_manifests(tmp_path):
    write(tmp_path, pictures("."))
    rows = [(f"{n}.png", name, *box) for n in range(COUNT) for name, box, _ in scene(n)[1] or [(None, [None] * 4, 0)]]
    frame = pandas.DataFrame(rows, columns=["filename", "class", "xmin", "ymin", "xmax", "ymax"])
    frame.sample(frac=1, random_state=0).sort_index().to_csv("boxes.csv", index=False)
    sides = {"boxes": ["xmin", "ymin", "xmax", "ymax"]}
    for given in ("boxes.csv", frame):
        assert_scenes(ManifestDataModule(given, columns=sides, box_format="xyxy", **OPTIONS), range(COUNT))
    lists = [
        {
            "image": f"{n}.png",
            "bbox": [as_xywh(box) for _, box, _ in scene(n)[1]],
            "labels": [name for name, _, _ in scene(n)[1]],
        }
        for n in range(COUNT)
    ]
    pandas.DataFrame(lists).to_csv("lists.csv", index=False)
    for given in (lists, "lists.csv"):
        assert_scenes(ManifestDataModule(given, box_format="xywh", **OPTIONS), range(COUNT))
    with pytest.raises(OptionError, match="never guessed"):
        ManifestDataModule(frame, columns=sides)
    with pytest.raises(OptionError, match="box_format"):
        ManifestDataModule(lists, label_type="multilabel").train_dataloader()


@pytest.mark.parametrize("named", [False, True])
def test_boxes_in_shards_and_datasets(tmp_path, named):
    members = {}
    for n in range(COUNT):
        objects = [
            {"bbox": list(map(float, line.split()[1:])), "category": list(CLASSES)[int(line[0])]}
            for line in yolo_lines(n).splitlines()
        ]
        members |= {f"{n}.png": encode(scene(n)[0]), f"{n}.json": json.dumps({"objects": objects})}
    columns = {"boxes": "json.objects.bbox", "label": "json.objects.category"} if named else None
    assert_scenes(
        WebDatasetDataModule(tar(tmp_path / "a.tar", members), columns=columns, box_format="yolo", **OPTIONS),
        range(COUNT),
    )
    rows = {
        "image": [{"bytes": encode(scene(n)[0]), "path": None} for n in range(COUNT)],
        "objects": [
            {"bbox": [box for _, box, _ in scene(n)[1]], "category": [each[0] for each in scene(n)[1]]}
            for n in range(COUNT)
        ],
    }
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=list(CLASSES))),
    }
    dataset = datasets.Dataset.from_dict(rows, datasets.Features(image=datasets.Image(), objects=objects))
    columns = {"boxes": "objects.bbox", "labels": "objects.category"} if named else None
    data = HuggingFaceDataModule(dataset, columns=columns, box_format="xyxy", **OPTIONS)
    assert_scenes(data, range(COUNT))
    assert data.classes[1:] == list(CLASSES)


def test_a_mixture_merges_classes_by_name(tmp_path):
    voc = write(tmp_path / "voc", pictures(".", VAL) | xml(".", VAL))
    data = MixedDataModule([module(coco(tmp_path / "coco", count=8)), module(voc)], **OPTIONS)
    assert_scenes(data, range(COUNT))
    assert data.classes == ["__background__", *sorted(CLASSES)]


def test_a_split_gives_both_sides_the_rare_class(tmp_path):
    document = coco_document(range(40))
    rare = {each["image_id"] for each in document["annotations"][::12]}
    for each in document["annotations"]:
        each["category_id"] = 90 if each["image_id"] in rare else 3
    for seed in range(5):
        tables = module(coco(tmp_path, document, 40), val_split=0.2, split_seed=seed).tables
        assert len(rare & set(tables["val"].take("image_id"))) == round(len(rare) / 5)


@pytest.mark.parametrize("method", ["pack", "symlink", "manifest"])
def test_the_tools_keep_the_annotations(tmp_path, method):
    options = {"targets": ["masks", "keypoints"], "shuffle": False, **OPTIONS, "val_split": None}
    data = module(coco(tmp_path / "coco"), **{**options, "val_split": 4})
    if method == "pack":
        shards = tools.pack(data, "out")
        again = WebDatasetDataModule(shards["train"], shards["val"], **options)
    elif method == "manifest":
        tools.export_split(data, "out", method)
        again = ManifestDataModule(
            "out/train.jsonl", "out/val.jsonl", box_format="xywh", classes=data.classes, **options
        )
    else:
        tools.export_split(data, "out", method)
        again = module("out", **options)
    assert again.classes == data.classes
    assert method == "manifest" or again.tables["val"].objects.mirrored == [0, 2, 1]
    for split in ("train", "val"):
        for first, second in zip(samples(data, split), samples(again, split), strict=True):
            assert all(
                torch.equal(first[name], second[name])
                for name in ("image", "boxes", "labels", "masks", "keypoints", "area")
            )
