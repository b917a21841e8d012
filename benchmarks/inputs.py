"""The benchmarks' inputs, made once from public sample sets, in a scratch folder."""

import gzip
import io
import json
import shutil
import tarfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from functools import wraps
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO


def made_once(make: Callable[["Inputs", Path], None]) -> property:
    @wraps(make)
    def folder(inputs: "Inputs") -> Path:
        path = inputs.scratch / make.__name__
        if not path.exists():
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            make(inputs, partial)
            partial.rename(path)
        return path

    return property(folder)


def _copies(files: list[Path], count: int, name: Callable[[int], Path]) -> None:
    for number, file in enumerate(islice(cycle(files), count)):
        name(number).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, name(number))


def labelled(folder: Path) -> list[tuple[Path, int]]:
    return [(file, int(file.parent.name)) for file in sorted(folder.glob("*/*.*"))]


@dataclass(frozen=True)
class Inputs:
    samples: Path
    scratch: Path
    cleanup: ExitStack = field(default_factory=ExitStack)

    def _files(self, pattern: str) -> list[Path]:
        return sorted(self.samples.glob(pattern))

    @made_once
    def imagenet(self, out: Path) -> None:
        _copies(self._files("imagenet-sample/*.JPEG"), 2000, lambda n: out / str(n % 10) / f"{n:05}.jpg")

    @made_once
    def many_imagenet(self, out: Path) -> None:
        """Enough batches of 256 for 16 workers."""
        _copies(self._files("imagenet-sample/*.JPEG"), 48 * 256, lambda n: out / str(n % 10) / f"{n:05}.jpg")

    @made_once
    def insects(self, out: Path) -> None:
        """Other ImageNet JPEGs, which nothing is tuned on."""
        files = [file for file in self._files("hymenoptera_data/*/*/*.jpg") if Image.open(file).format == "JPEG"]
        _copies(files, 1024, lambda n: out / str(n % 10) / f"{n:05}.jpg")

    @made_once
    def coco(self, out: Path) -> None:
        _copies(self._files("coco-captions/val2017/*.jpg"), 1000, lambda n: out / str(n % 10) / f"{n:05}.jpg")

    @made_once
    def objects(self, out: Path) -> None:
        """The same images and boxes in COCO's format and in YOLO's. The peers cannot load an image without boxes."""
        source = self.samples / "coco-objects"
        document = json.loads((source / "annotations/instances_val2017.json").read_text())
        index = {each["id"]: at for at, each in enumerate(document["categories"])}
        by_image = {
            each["id"]: [one for one in document["annotations"] if one["image_id"] == each["id"] and not one["iscrowd"]]
            for each in document["images"]
        }
        chosen = list(islice(cycle(each for each in document["images"] if by_image[each["id"]]), 480))
        _copies(
            [source / "val2017" / each["file_name"] for each in chosen], len(chosen), lambda n: out / f"images/{n}.jpg"
        )
        (out / "labels").mkdir()
        annotations = []
        for number, image in enumerate(chosen):
            size, lines = np.array([image["width"], image["height"]] * 2), []
            for each in by_image[image["id"]]:
                x, y, width, height = each["bbox"]
                lines.append(
                    " ".join(
                        map(
                            str,
                            [
                                index[each["category_id"]],
                                *(np.array([x + width / 2, y + height / 2, width, height]) / size).round(6),
                            ],
                        )
                    )
                )
                annotations.append({**each, "id": len(annotations), "image_id": number})
            (out / f"labels/{number}.txt").write_text("\n".join(lines))
        images = [{**each, "id": number, "file_name": f"{number}.jpg"} for number, each in enumerate(chosen)]
        (out / "objects.json").write_text(json.dumps({**document, "images": images, "annotations": annotations}))
        (out / "classes.txt").write_text("\n".join(each["name"] for each in document["categories"]))

    @made_once
    def small_jpegs(self, out: Path) -> None:
        _copies(self._files("cifar10-jpg/*/*/*.jpg"), 20_000, lambda n: out / str(n % 10) / f"{n:05}.jpg")

    @made_once
    def small_arrays(self, out: Path) -> None:
        pixels = np.stack([np.asarray(Image.open(file)) for file in self._files("cifar10-jpg/*/*/*.jpg")])
        np.save(out / "images.npy", np.resize(pixels, (50_000, 32, 32, 3)))

    @made_once
    def photos(self, out: Path) -> None:
        """Mosaics of real photographs at their own scale: an enlarged one would be far too easy to decode."""
        tiles = cycle(Image.open(file).convert("RGB") for file in self._files("exif-orientation/*_1.jpg"))
        for number in range(48):
            photo = Image.new("RGB", (4000, 3000))
            for top in range(-number * 20, 3000, 1200):
                for left in range(-number * 20, 4000, 1200):
                    photo.paste(next(tiles), (left, top))
            (out / str(number % 2)).mkdir(exist_ok=True)
            photo.save(out / str(number % 2) / f"{number}.jpg", quality=92)

    @made_once
    def photo_pngs(self, out: Path) -> None:
        for number, file in enumerate(self._files("imagenet-sample/*.JPEG")):
            (out / str(number % 2)).mkdir(exist_ok=True)
            Image.open(file).convert("RGB").save(out / str(number % 2) / f"{number}.png")

    @made_once
    def controlnet(self, out: Path) -> None:
        _copies(self._files("fill50k/target/*"), 400, lambda n: out / "images" / f"{n}.png")
        _copies(self._files("fill50k/source/*"), 400, lambda n: out / "conditioning_images" / f"{n}.png")
        (out / "prompts").mkdir()
        for number in range(400):
            (out / "prompts" / f"{number}.txt").write_text(f"circle number {number}")

    @made_once
    def segmentation(self, out: Path) -> None:
        source = self.samples / "coco-objects"
        with redirect_stdout(None):
            coco = COCO(source / "annotations/instances_val2017.json")
        (out / "drawn").mkdir()
        for id, image in coco.imgs.items():
            mask = np.zeros((image["height"], image["width"]), np.uint8)
            for each in coco.imgToAnns[id]:
                mask[coco.annToMask(each) > 0] = each["category_id"]
            Image.fromarray(mask).save(out / "drawn" / Path(image["file_name"]).with_suffix(".png"))
        masks = sorted((out / "drawn").iterdir())
        _copies([source / f"val2017/{each.stem}.jpg" for each in masks], 900, lambda n: out / "images" / f"{n}.jpg")
        _copies(masks, 900, lambda n: out / "masks" / f"{n}.png")
        shutil.rmtree(out / "drawn")

    def _captions(self) -> list[str]:
        (file,) = self._files("coco-captions/**/captions*.json")
        return [each["caption"] for each in json.loads(file.read_text())["annotations"]]

    @made_once
    def captioned_photos(self, out: Path) -> None:
        """Of 1.5 to 2.5 megapixels, in five shapes, each cut from another place in the mosaics."""
        shapes, rows = cycle([(1920, 1280), (1280, 1280), (1200, 1800), (1600, 1200), (1080, 1920)]), []
        photos = [Image.open(file).convert("RGB") for file in sorted(self.photos.glob("*/*.jpg"))[:8]]
        for number, (caption, (width, height)) in enumerate(zip((self._captions() * 2)[:320], shapes, strict=False)):
            left, top = 4 * number, 2 * number
            photos[number % 8].crop((left, top, left + width, top + height)).save(out / f"{number}.jpg", quality=92)
            rows.append({"image": str(out.with_suffix("") / f"{number}.jpg"), "text": caption})
        (out / "captions.json").write_text(json.dumps(rows))

    @made_once
    def conversations(self, out: Path) -> None:
        """Three questions and answers about each COCO image, made of captions."""
        captions, rows = cycle(self._captions()), []
        for file, _ in labelled(self.coco)[:480]:
            turns = [("user", 1), ("assistant", 3)] * 3
            messages = [{"role": role, "content": " ".join(islice(captions, count))} for role, count in turns]
            rows.append({"images": [str(file)], "messages": messages})
        (out / "conversations.json").write_text(json.dumps(rows))

    @made_once
    def manifests(self, out: Path) -> None:
        rows = [{"image": str(file), "label": label} for file, label in labelled(self.imagenet)]
        (out / "labels.csv").write_text("image,label\n" + "".join(f"{row['image']},{row['label']}\n" for row in rows))
        prompts = [{"image": row["image"], "prompt": f"a photo of class {row['label']}"} for row in rows[:600]]
        (out / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))

    @made_once
    def shards(self, out: Path) -> None:
        samples = labelled(self.imagenet) * 2
        for shard in range(8):
            with tarfile.open(out / f"{shard}.tar", "w") as archive:
                for number, (file, label) in enumerate(samples[shard::8]):
                    for suffix, data in (("jpg", file.read_bytes()), ("cls", b"%d" % label)):
                        info = tarfile.TarInfo(f"{number:05}.{suffix}")
                        info.size = len(data)
                        archive.addfile(info, io.BytesIO(data))

    @made_once
    def tiny_shards(self, out: Path) -> None:
        for number, file in enumerate(islice(cycle(self._files("cifar10-jpg/*/*/*.jpg")), 40_000)):
            with tarfile.open(out / f"{number}.tar", "w") as archive:
                archive.add(file, "0.jpg")

    @made_once
    def huggingface(self, out: Path) -> None:
        import datasets

        files, labels = zip(*labelled(self.imagenet), strict=True)
        # The cache knows these by their content, so each copy gets an ending of its own.
        images = [{"bytes": file.read_bytes() + file.name.encode(), "path": None} for file in files]
        columns = {"image": images, "label": labels}
        datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk(str(out))

    @made_once
    def mnist(self, out: Path) -> None:
        """The test images stand in for the training ones too."""
        (raw := out / "MNIST" / "raw").mkdir(parents=True)
        for file in self._files("mnist/t10k*"):
            for prefix in ("t10k", "train"):
                (raw / file.stem.replace("t10k", prefix)).write_bytes(gzip.decompress(file.read_bytes()))
