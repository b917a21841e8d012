"""Images with boxes, in the formats that detection sets come in."""

from collections.abc import Mapping
from dataclasses import dataclass

from datamodules.errors import DataError, OptionError, summarize
from datamodules.modules.base import DataModule
from datamodules.sources import listing
from datamodules.sources.objects.layouts import ALL, Reader, find_splits
from datamodules.system.files import PathLike, absolute
from datamodules.table import Table
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class DetectionDataModule(DataModule):
    """Reads boxes, masks and keypoints from COCO's JSON, YOLO's YAML or folder, or VOC's folder.

    Args:
        train: A file, a folder or an archive. If it has splits of its own, all of those are used.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction, which may be a folder of images alone.
        root: The folder of COCO's images, or that which YOLO's paths start from. None looks beside the file.

    Examples:
        >>> data = DetectionDataModule("annotations/instances_train2017.json", targets=["masks"])
        >>> images, targets = next(iter(data.train_dataloader()))
    """

    train: PathLike | None = None
    val: Mapping[str, PathLike] | PathLike | None = None
    test: Mapping[str, PathLike] | PathLike | None = None
    predict: PathLike | None = None
    root: PathLike | None = None

    @property
    def reads_boxes(self) -> bool:
        return True

    def read(self) -> dict[str, Table]:
        tables = {split: read(self.skipped) for split, read in self._readers().items()}
        for split, table in list(tables.items()):
            if table.objects is None or len(table.objects.table) or split == Role.PREDICT:
                continue
            if split == Role.TEST and Role.PREDICT not in tables:  # whose annotations are secret
                tables[Role.PREDICT.value] = tables.pop(split)
            else:
                raise DataError(
                    f"Found no objects for the images of {table.objects.title}, such as {table.id(0)!r}. They need "
                    "COCO's JSON, YOLO's labels/ or VOC's XML files. Images alone can be given as predict=."
                )
        return tables

    def _readers(self) -> dict[str, Reader]:
        root = None if self.root is None else listing.existing_folder(self.root)
        given, readers = self.given_splits(), dict[str, Reader]()
        for split, place in given.items():
            found = find_splits(absolute(place), root, self.targets)
            role = Role.of(split).value
            if split == Role.TRAIN and ALL not in found:
                taken = {Role.of(each) for each in given} - {Role.TRAIN}
                readers |= {own: reader for own, reader in found.items() if Role.of(own) not in taken}
            elif reader := found.get(ALL) or found.get(role) or (role == Role.PREDICT and found.get("test")):
                readers[split] = reader
            else:
                raise OptionError(
                    f"{place} has no {role} split, only {summarize(found)}. Give that split's own file or folder."
                )
        return readers
