"""The one LightningDataModule. A module for a kind of data says how to read it, and inherits all the rest."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from PIL import Image

from datamodules.cache.pixels import PixelCache
from datamodules.collate import Collate
from datamodules.errors import DataError, OptionError
from datamodules.kernel.passes import Form
from datamodules.loading.batches import BatchMaker
from datamodules.loading.context import Job
from datamodules.loading.loader import Loader
from datamodules.loading.on_device import OnDevice
from datamodules.loading.plans import Plan, TablePlan
from datamodules.loading.samples import Samples
from datamodules.loading.stream import StreamPlan
from datamodules.modules import assembly
from datamodules.modules.configured import Configured
from datamodules.modules.preview import draw_batch
from datamodules.options import Options, height_and_width
from datamodules.sampling.order import Order
from datamodules.splits.assignment import SPLITS
from datamodules.splits.catalogue import CATALOGUE_OPTIONS, Catalogue
from datamodules.splits.fingerprint import is_resplit
from datamodules.table import Stream, Table
from datamodules.table.fields import IMAGE, LABEL
from datamodules.table.skipped import Skipped
from datamodules.training.checkpoint import state_in_checkpoint
from datamodules.training.cursor import Cursor, is_our_state
from datamodules.training.train_loader import TrainLoader
from datamodules.transforms.default_recipes import DefaultRecipe
from datamodules.transforms.recipe import Recipe, parse

log = logging.getLogger(__name__)

AnyLoader = TypeVar("AnyLoader", bound=Loader)


@dataclass(eq=False, repr=False)
class DataModule(Configured):
    """Subclasses are dataclasses that add their own arguments and implement `read`. `Options` lists the rest."""

    usual_tuple: ClassVar[tuple[str, ...] | None] = None
    read_with: ClassVar[Sequence[str]] = CATALOGUE_OPTIONS  # options whose change means reading the data again

    def read(self) -> Mapping[str, Table | Stream]:
        """The data's own splits, under the names "train", "val", "test" and "predict"."""
        raise NotImplementedError

    def usual(self, table: Table) -> DefaultRecipe | None:
        """The recipes to use where the user gives no transform."""
        return DefaultRecipe.for_fields(table.columns)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._trained_classes: list[str] | None = None
        self._start_job()
        self._forget()

    def _forget(self) -> None:
        self._catalogue: Catalogue | None = None
        self._setting_up = False
        self._datasets: dict[str, Samples] = {}
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    def setup(self, stage: str | None = None) -> None:
        """Read and split the data. Every stage gets all the splits, so later calls have nothing to do."""
        if self._catalogue is None:
            self.check_options()
            self._adopt(self._read_catalogue())
        self._job.agree(self._ready().fingerprint, again=self._job.trainer is not None)
        trainer, cursor = self._job.trainer, self._cursor
        if trainer and stage == "fit" and cursor.loop and cursor.loop.belongs_to(trainer):
            cursor.load_state_dict(self.state_dict())  # a second fit goes on as a resumed one would

    def teardown(self, stage: str | None = None) -> None:
        for loader in self._loaders:
            loader.close()
        self.skipped.report()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def train_dataloader(self) -> TrainLoader:
        parts = self._loader_parts("train")
        return self._tracked(TrainLoader(self._cursor, self._ready().fingerprint, *parts))

    def val_dataloader(self) -> Loader | list[Loader]:
        """An empty list, which turns validation off, if there is no such split."""
        return self.dataloader("val") if "val" in self.tables else []

    def test_dataloader(self) -> Loader:
        return self.dataloader("test")

    def predict_dataloader(self) -> Loader:
        """Goes through the data given for prediction, or else test, or else val, or else all of it."""
        return self.dataloader("predict")

    def dataloader(self, split: str) -> Loader:
        """A loader whose every pass is the same. For train, that is the first epoch."""
        return self._tracked(Loader(*self._loader_parts(split)))

    @property
    def tables(self) -> Mapping[str, Table]:
        """The samples of each split. A stream's table has its columns, but no rows."""
        return self._ready().tables

    @property
    def streams(self) -> Mapping[str, Stream]:
        """The splits whose length is unknown."""
        return self._ready().streams

    @property
    def train_dataset(self) -> Samples | None:
        return self._dataset_if_ready("train")

    @property
    def val_dataset(self) -> Samples | None:
        return self._dataset_if_ready("val")

    @property
    def test_dataset(self) -> Samples | None:
        return self._dataset_if_ready("test")

    @property
    def predict_dataset(self) -> Samples | None:
        return self._dataset_if_ready("predict")

    @property
    def num_classes(self) -> int | None:
        classes = self._ready().classes
        return None if classes is None else len(classes)

    @property
    def skipped(self) -> Skipped:
        """This rank's bad samples under `on_error="skip"`: the reason for each id."""
        return self._job.skipped

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict(self._ready().fingerprint, self._ready().classes)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the checkpoint's class map, and unless the Trainer is only evaluating, its place in the data."""
        if not is_our_state(state_dict):
            return
        self._use_classes(state_dict["classes"])
        if self._job.trainer is None or self._job.trainer.state.fn == "fit":
            self._cursor.load_state_dict(state_dict)
        elif is_resplit(state_dict["data"], self._ready().fingerprint):
            log.warning("The data is split otherwise than for the checkpoint, so this may score its training samples.")

    def preview(self, split: str = "train", count: int = 16) -> Image.Image:
        """A PIL image of a batch as the model gets it, with its labels, captions and masks."""
        # Our own collate components may change the pictures, as Mix does; what others make could be anything.
        collate = self.collate_fn if type(self.collate_fn).__module__ == Collate.__module__ else Collate()
        plain = {"as_tuple": None, "rename": None, "batch_size": count, "eval_batch_size": count}
        return draw_batch(self.first_batch(split, collate_fn=collate, **plain), self.dataset(split))

    def first_batch(self, split: str = "train", **options: Any) -> Any:
        """A batch to look at, made in the caller with no cache, ranks or device, and under other loading options."""
        alone = {"rank": 0, "world_size": 1, "num_workers": 0, "drop_last": False, "cache": False, "cache_dir": None}
        twin = self.with_options(**alone, pin_memory=False, normalize_on_device=False, **options)
        twin._catalogue = self._ready()
        loader = twin.dataloader(split)
        loader.announces = False
        return next(iter(loader))

    def dataset(self, split: str) -> Samples:
        if split not in self.tables:
            remedy = f"Give {split} data, or set {split}_split." if split in ("val", "test") else "Give it some."
            raise DataError(f"{type(self).__name__} has no {split} split. {remedy}")
        if split not in self._datasets:
            self._datasets[split] = self._samples(split, self.tables[split])
        return self._datasets[split]

    def _samples(self, split: str, table: Table) -> Samples:
        shaping = assembly.shaping(self, table, split, None if split == "predict" else self.usual_tuple)
        return assembly.samples(self, table, shaping, self._transform(split, table), self._usual_size(table), Form.PIL)

    def _transform(self, split: str, table: Table) -> Any:
        training = split == "train"
        own, other = (self.train_transform, self.eval_transform)[:: 1 if training else -1]
        if own is not None or (usual := self.usual(table)) is None:
            return own
        native = partial(assembly.common_size, table) if len(table) and IMAGE in table.images else None
        return usual.transform(training, height_and_width(self.image_size), other, not self.buckets, native)

    def _usual_size(self, table: Table) -> tuple[int, int]:
        return height_and_width(self.image_size) or (self.usual(table) or DefaultRecipe()).size

    def _collate(self, split: str) -> Any:
        collate = Collate() if self.collate_fn is None else self.collate_fn
        if isinstance(collate, Collate):
            return collate.for_split(split == "train", self.num_classes, self.ignore_index)
        return collate

    def _order(self, split: str, dataset: Samples) -> Order:
        return assembly.order(self, dataset, split == "train")

    def _loader_parts(self, split: str) -> tuple[Any, ...]:
        trainer = self._job.trainer
        if trainer and trainer.ckpt_path and trainer.state.fn != "fit":
            # Lightning hands over only state that a module of this very class saved.
            state = state_in_checkpoint(trainer.ckpt_path)
            if self._trained_classes is None or state.get("classes") != self._trained_classes:
                self.load_state_dict(state)
        dataset, training = self.dataset(split), split == "train"
        if dataset.table.images and LABEL in (dataset.shaping.as_tuple or ()) and LABEL not in dataset.table.columns:
            raise DataError(
                f"The {split} images, such as {dataset.table.id(0)!r}, have no labels. Put them in a folder for each "
                "class, or set as_tuple=None to do without."
            )
        batch_size = self.batch_size if training else self.eval_batch_size or self.batch_size
        plan: Plan
        if split in self.streams:
            if training and (self.sampler is not None or self.sample_weights is not None):
                raise OptionError("A stream can only be read in order, so it takes no sampler or sample_weights.")
            plan = StreamPlan(self._job, batch_size, training, self.streams[split])
        else:
            plan = TablePlan(self._job, batch_size, training, dataset, self._order(split, dataset))
        finish = None
        if self.normalize_on_device:
            finish = OnDevice(dataset, partial(getattr, self._job, "device"), self.collate_fn is not None)
            dataset = finish.samples
        return split, plan, BatchMaker(dataset, self._collate(split), self.skipped.allowed), self._cache, finish

    def _tracked(self, loader: AnyLoader) -> AnyLoader:
        self._loaders.add(loader)
        return loader

    def _cache(self) -> PixelCache | None:
        columns = {id(column): column for table in self._image_tables() for column in table.images.values()}
        first = next((column.name(0) for column in columns.values() if len(column)), "a stream")
        images = sum(len(column) or 1 << 20 for column in columns.values())
        # Another size means other pixels to keep; in a file of their own, a cache_dir can drop the old ones.
        given = [Recipe.of(parse(each)).fixed_size for each in (self.train_transform, self.eval_transform)]
        sizes = [size for size in (height_and_width(self.image_size), *given) if size]
        return self._job.cache(f"{type(self).__name__} from {first}, at {sizes or 'the usual size'}", images)

    def _image_tables(self) -> list[Table]:
        return list(self.tables.values())

    def _read_catalogue(self) -> Catalogue:
        return Catalogue.of(self.read(), self, self._given_classes, self.skipped)

    def _adopt(self, catalogue: Catalogue) -> None:
        self._catalogue, self._datasets = catalogue.under(self._trained_classes), {}
        vars(self)["classes"] = self._catalogue.classes

    def _use_classes(self, classes: Sequence[str] | None) -> None:
        self._trained_classes = None if classes is None else list(classes)
        if self._catalogue and self._trained_classes not in (None, self.classes):
            self._adopt(self._catalogue)

    def _ready(self) -> Catalogue:
        # A subclass's setup may use the data before it calls ours, or never call ours.
        if self._catalogue is None and not self._setting_up:
            self._setting_up = True
            try:
                self.prepare_data()
                self.setup(None)
            finally:
                self._setting_up = False
        if self._catalogue is None:
            DataModule.setup(self)
        assert self._catalogue
        return self._catalogue

    def _dataset_if_ready(self, split: str) -> Samples | None:
        return self.dataset(split) if self._catalogue and split in self.tables.keys() - self.streams.keys() else None

    def _start_job(self) -> None:
        self._job = Job(self, partial(getattr, self, "trainer"))
        self._cursor = Cursor()

    def _option_changed(self, name: str) -> None:
        self._datasets, self.skipped.allowed = {}, self.on_error == "skip"
        if name in self.read_with or not hasattr(Options, name):
            self._catalogue = None

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "trainer": None})
        twin._start_job()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank reads the data again, which maps its indexes instead of copying them."""
        return {**self.__dict__, **dict.fromkeys(("_catalogue", "_datasets", "_loaders"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()

    def __str__(self) -> str:
        tables = self._catalogue.tables if self._catalogue else {}
        sizes = ", ".join(f"{split} {len(table) or 'a stream'}" for split, table in tables.items())
        return f"{type(self).__name__}({sizes or 'not set up yet'})"


def given_splits(module: DataModule) -> dict[str, Any]:
    """What a module was given as `train`, `val`, `test` and `predict`."""
    return {split: data for split in (*SPLITS, "predict") if (data := getattr(module, split)) is not None}
