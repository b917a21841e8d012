"""Torchvision's classification sets, by name."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from datamodules.modules.base import DataModule
from datamodules.sources import index_folder
from datamodules.sources.torchvision import dataset_class, open_splits, read_dataset
from datamodules.system.files import PathLike, absolute
from datamodules.system.hashing import digest
from datamodules.table import Arrays, Table
from datamodules.table.fields import IMAGE, LABEL
from datamodules.table.split import Role, Split
from datamodules.transforms.default_recipes import DefaultRecipe

_SMALL = DefaultRecipe(mean=(0.5,), std=(0.5,), area=None, flip=False, centre=1.0, exact=True)
_RECIPES = {
    "MNIST": replace(_SMALL, mean=(0.1307,), std=(0.3081,)),
    "FashionMNIST": replace(_SMALL, mean=(0.2860,), std=(0.3530,), flip=True),
    "CIFAR10": replace(_SMALL, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616), padding=4, flip=True),
    "CIFAR100": replace(_SMALL, mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762), padding=4, flip=True),
}


@dataclass(eq=False, repr=False)
class TorchvisionDataModule(DataModule):
    """One of torchvision's classification sets, with its official splits.

    Args:
        name: Of the dataset's class, in any letter case.
        root: The folder that it is kept in.
        download: Whether to fetch it if it is not there.
        arguments: For the dataset's class, such as EMNIST's `split`.

    Examples:
        >>> data = TorchvisionDataModule("CIFAR10", "data", batch_size=256)
    """

    name: str
    root: PathLike = "data"
    download: bool = True
    _: KW_ONLY
    arguments: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        # Opening a set may unpack archives too, as ImageNet does; two jobs must not do that at once.
        if not self.is_set_up:
            with index_folder.locked(f"{digest(absolute(self.root)):016x}"):
                self._open(self.download)

    def read(self) -> dict[str, Table]:
        tables = {split: read_dataset(each, split, absolute(self.root)) for split, each in self._open(False).items()}
        # STL-10's unlabelled images, and test sets whose labels are secret, have -1.
        return {split: table for split, table in tables.items() if table.take(LABEL).min() >= 0}

    def default_tuple(self, split: Split) -> tuple[str, ...] | None:
        return None if split.role is Role.PREDICT else (IMAGE, LABEL)

    def default_recipe(self, table: Table) -> DefaultRecipe:
        if not isinstance(images := table.columns.get(IMAGE), Arrays):
            return DefaultRecipe()
        return replace(_RECIPES.get(dataset_class(self.name).__name__, _SMALL), size=images.pixels.shape[1:3])

    def _open(self, download: bool) -> dict[str, Any]:
        return open_splits(dataset_class(self.name), absolute(self.root), download, self.arguments or {})
