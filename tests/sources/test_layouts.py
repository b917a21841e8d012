"""Each line of docs/layouts.md, on a small copy of that data set's layout."""

import json
import re
from pathlib import Path

import pandas
import pytest
from PIL import Image

import datamodules
from tests.data import encode, jpeg, png, rows, write

PAGE = Path(__file__).parents[2] / "docs/layouts.md"
LINES = dict(re.findall(r"^\| ([^|`]+) \| `(.*)` \|$", PAGE.read_text(), re.MULTILINE))
JPG, PNG = jpeg(0), png(0)


def mask(id):
    return encode(Image.new("L", (40, 30), id))


def each_is(content, *names):
    return dict.fromkeys(names, content)


def sentences(folder, name, split, *texts):
    return {
        "filepath": folder,
        "filename": name,
        "split": split,
        "sentences": [{"tokens": each.split(), "raw": each, "sentid": 1} for each in texts],
    }


# The files, and each split's targets in the order of its samples.
LAYOUTS = {
    "Dogs vs Cats": (
        each_is(JPG, "train/cat.0.jpg", "train/dog.0.jpg", "train/dog.1.jpg", "test1/1.jpg"),
        {"train": ["cat", "dog", "dog"]},
    ),
    "ImageNet from Kaggle": (
        each_is(
            JPG,
            *(f"ILSVRC/Data/CLS-LOC/{each}.JPEG" for each in ("train/n01440764/1", "train/n01443537/1", "val/val_1")),
        )
        | {"LOC_val_solution.csv": "ImageId,PredictionString\nval_1,n01443537 85 1 499 272 n01443537 3 4 50 60 \n"},
        {"train": ["n01440764", "n01443537"], "val": ["n01443537"]},
    ),
    "Tiny ImageNet": (
        each_is(JPG, "train/n01/images/n01_0.JPEG", "train/n02/images/n02_0.JPEG", "val/images/val_0.JPEG")
        | {
            "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t0\t9\t9",
            "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t3\t9\t8\n",
        },
        {"train": ["n01", "n02"], "val": ["n02"]},
    ),
    "CUB": (
        each_is(JPG, "images/001.Auk/a.jpg", "images/001.Auk/b.jpg", "images/002.Tern/c.jpg")
        | {
            "images.txt": "1 001.Auk/a.jpg\n2 001.Auk/b.jpg\n3 002.Tern/c.jpg\n",
            "train_test_split.txt": "1 0\n2 1\n3 1\n",
        },
        {"train": ["001.Auk", "002.Tern"], "test": ["001.Auk"]},
    ),
    "Oxford Pets": (
        each_is(JPG, "images/Bengal_1.jpg", "images/Bengal_2.jpg", "images/great_pyrenees_10.jpg")
        | {"images/Bengal_1.mat": "x", "annotations/test.txt": "Bengal_2 6 1 2\n"}
        | {"annotations/trainval.txt": "Bengal_1 6 1 2\ngreat_pyrenees_10 16 2 10\n"},
        {"train": ["Bengal", "great_pyrenees"], "test": ["Bengal"]},
    ),
    "CelebA from Kaggle": (
        each_is(JPG, *(f"img_align_celeba/img_align_celeba/{n}.jpg" for n in range(3)))
        | {"list_attr_celeba.csv": "image_id,Bald,Smiling\n0.jpg,1,-1\n1.jpg,-1,1\n2.jpg,1,1\n"}
        | {"list_eval_partition.csv": "image_id,partition\n0.jpg,0\n1.jpg,1\n2.jpg,2\n"},
        {"train": [[0]], "val": [[1]], "test": [[1]]},
    ),
    "HAM10000": (
        each_is(JPG, "HAM10000_images_part_1/ISIC_1.jpg", "HAM10000_images_part_2/ISIC_2.jpg")
        | {"HAM10000_metadata.csv": "lesion_id,image_id,dx\nHAM_1,ISIC_2,nv\nHAM_2,ISIC_1,bkl\n"},
        {"train": ["nv", "bkl"]},
    ),
    "UTKFace": (each_is(JPG, "UTKFace/100_0_0_17.jpg.chip.jpg", "UTKFace/39_1_17.jpg.chip.jpg"), {"train": [39, 100]}),
    "Carvana": (
        each_is(JPG, "train/0a_01.jpg", "test/0b_01.jpg") | {"train_masks/0a_01_mask.gif": mask(1)},
        {"train": [1]},
    ),
    "Food-101": (
        each_is(JPG, "images/apple_pie/1.jpg", "images/pho/2.jpg", "images/pho/3.jpg")
        | {
            "meta/train.json": '{"pho": ["pho/2"], "apple_pie": ["apple_pie/1"]}',
            "meta/test.json": '{"pho": ["pho/3"]}',
        },
        {"train": ["pho", "apple_pie"], "test": ["pho"]},
    ),
    "CelebA": (
        each_is(JPG, "img_align_celeba/000001.jpg", "img_align_celeba/000002.jpg")
        | {"list_attr_celeba.txt": "2\nBald Male Sideburns Smiling \n000001.jpg -1  1  1 -1\n000002.jpg  1 -1 -1  1\n"},
        {"train": [[1, 0], [0, 1]]},
    ),
    "a one-hot CSV": (
        each_is(JPG, "images/Train_0.jpg", "images/Train_1.jpg")
        | {"train.csv": "image_id,healthy,rust,scab\nTrain_0,0,0,1\nTrain_1,1,0,0\n"},
        {"train": ["scab", "healthy"]},
    ),
    "Roboflow's multi-label": (
        each_is(JPG, "train/a.jpg", "valid/b.jpg")
        | {
            "train/_classes.csv": "filename, ant, bee\na.jpg, 1, 1\n",
            "valid/_classes.csv": "filename, ant, bee\nb.jpg, 0, 1\n",
        },
        {"train": [[1, 1]], "val": [[0, 1]]},
    ),
    "Roboflow's masks": (
        each_is(JPG, "train/a_jpg.rf.0f.jpg", "valid/b_jpg.rf.1e.jpg")
        | {"train/a_jpg.rf.0f_mask.png": mask(1), "valid/b_jpg.rf.1e_mask.png": mask(2)},
        {"train": [1], "val": [2]},
    ),
    "Flickr8k": (
        {
            "Flicker8k_Dataset/1_a.jpg": JPG,
            "Flickr8k.token.txt": "1_a.jpg#0\tA dog runs on the grass .\n1_a.jpg#1\tA brown dog , running .\n",
        },
        {"train": ["A dog runs on the grass .", "A brown dog , running ."]},
    ),
    "Karpathy's splits": (
        each_is(JPG, "train2014/a.jpg", "val2014/b.jpg", "val2014/c.jpg")
        | {
            "dataset_coco.json": json.dumps(
                {
                    "dataset": "coco",
                    "images": [
                        sentences("val2014", "c.jpg", "test", "An owl."),
                        sentences("train2014", "a.jpg", "train", "A fox.", "Fur."),
                        sentences("val2014", "b.jpg", "restval", "A cat."),
                    ],
                }
            )
        },
        {"train": ["A fox.", "Fur.", "A cat."], "test": ["An owl."]},
    ),
    "VOC's masks": (
        each_is(JPG, *(f"VOC2012/JPEGImages/{n}.jpg" for n in range(1, 5)))
        | {f"VOC2012/SegmentationClass/{n}.png": mask(n) for n in range(1, 4)}
        | {
            f"VOC2012/ImageSets/{name}.txt": stems
            for name, stems in {
                "Segmentation/train": "1\n3\n",
                "Segmentation/val": "2\n",
                "Segmentation/trainval": "1\n2\n3\n",
                "Main/train": "4\n",
            }.items()
        },
        {"train": [1, 3], "val": [2]},
    ),
    "Cityscapes": (
        each_is(
            PNG,
            "leftImg8bit/train/ulm/ulm_0_19_leftImg8bit.png",
            "leftImg8bit/val/bonn/bonn_0_19_leftImg8bit.png",
            "gtFine/train/ulm/ulm_0_19_gtFine_color.png",
        )
        | {
            "gtFine/train/ulm/ulm_0_19_gtFine_labelIds.png": mask(7),
            "gtFine/val/bonn/bonn_0_19_gtFine_labelIds.png": mask(8),
        },
        {"train": [7], "val": [8]},
    ),
    "ADE20K": (
        each_is(JPG, "images/training/ADE_train_1.jpg", "images/validation/ADE_val_1.jpg")
        | {"annotations/training/ADE_train_1.png": mask(3), "annotations/validation/ADE_val_1.png": mask(4)},
        {"train": [3], "val": [4]},
    ),
}


def targets(module, split):
    def target(row):
        if "label" not in row:
            return row["text"] if "text" in row else int(row["mask"].max())
        return row["label"].tolist() if row["label"].is_floating_point() else module.classes[row["label"]]

    return [target(row) for row in rows(module.dataloader(split, augment=False))]


@pytest.mark.parametrize("name", sorted(LINES.keys() | LAYOUTS.keys()))
def test_the_line_reads_the_layout(tmp_path, name):
    files, expected = LAYOUTS[name]
    write(tmp_path, files)
    module = eval(LINES[name], {**vars(datamodules), "pd": pandas})
    module = module.with_options(
        as_tuple=None, image_size=16, num_workers=0, val_split=None if "val" in expected else 0
    )
    assert {split: targets(module, split) for split in module.tables if split != "predict"} == expected
