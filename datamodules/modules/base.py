"""The one LightningDataModule. A module for a kind of data says how to read it, and inherits all the rest."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from PIL import Image

from datamodules.collate import Collate
from datamodules.errors import DataError, OptionError, suggest, summarize
from datamodules.language.packing import check_packable, spacers
from datamodules.language.process import Process, check_texts
from datamodules.loading.batches import BatchMaker
from datamodules.loading.config import LoaderConfig
from datamodules.loading.extra_fields import INDEX
from datamodules.loading.on_device import stopping_at_bytes
from datamodules.loading.parts import UserSteps
from datamodules.loading.plans import Plan, TablePlan
from datamodules.loading.samples import Samples
from datamodules.loading.stream import StreamPlan
from datamodules.loading.targets import Detections
from datamodules.modules import assembly
from datamodules.modules.ordering import evaluation_order, training_order
from datamodules.modules.preview import draw_batch
from datamodules.modules.reading import Reading
from datamodules.table.fields import LABEL
from datamodules.table.split import Role, Split
from datamodules.training.checkpoint import check_not_trained_on, states_at
from datamodules.training.context import TrainerContext
from datamodules.training.cursor import Cursor, is_our_state
from datamodules.training.loaders import SplitLoader, TrainLoader

_NEED_A_LENGTH = ("sampler", "sample_weights", "repeats", "group_by_length", "pack")

Loaders = SplitLoader | dict[str, SplitLoader]
Datasets = Samples | dict[str, Samples] | None


@dataclass(eq=False, repr=False)
class DataModule(Reading):
    """The base of every module. A subclass is a dataclass that adds its own arguments, and implements `read`.

    Args:
        batch_size: Samples in a batch, on each rank.

    Examples:
        >>> @dataclass(eq=False, repr=False)
        ... class Listed(DataModule):
        ...     paths: list[str]
        ...     def read(self):
        ...         paths = pa.array(self.paths)
        ...         return {"train": Table({"id": unique_ids(paths), "image": Files(".", paths)})}
    """

    def __post_init__(self) -> None:
        self._loaded_state: Mapping[str, Any] | None = None
        self._datasets: dict[tuple[str, Role], tuple[Split, Samples]] = {}
        super().__post_init__()

    def train_dataloader(self) -> TrainLoader:
        """Each pass is a new epoch, and `state_dict` has the place in it."""
        return TrainLoader(*self._loader_arguments(self._split("train")))

    def val_dataloader(self) -> Loaders | list[SplitLoader]:
        """A dict for named sets. If there is no such split, an empty list, which turns validation off."""
        return self._loaders(Role.VAL) if self.catalogue.with_role(Role.VAL) else []

    def test_dataloader(self) -> Loaders:
        """A dict for named sets."""
        return self._loaders(Role.TEST)

    def predict_dataloader(self) -> Loaders:
        """Goes through the data given for prediction, or else test, or else val, or else all of it."""
        return self._loaders(Role.PREDICT)

    def dataloader(self, split: str, augment: bool = True) -> SplitLoader:
        """A loader whose every pass is the same. For train, that is the first epoch.

        Args:
            split: "train", "val", "test" or "predict", or a named set such as "val/shifted".
            augment: False gives the training set as evaluation would get it: each sample once, in order.

        Examples:
            >>> features = torch.cat([model(images) for images, _ in data.dataloader("train", augment=False)])
        """
        return SplitLoader(*self._loader_arguments(self._split(split, augment)))

    def dataset(self, split: str, augment: bool = True) -> Samples:
        """An ordinary torch dataset.

        Args:
            split: As for `dataloader`.
            augment: Likewise.

        Examples:
            >>> image, label = data.dataset("val")[0]
        """
        return self._dataset(self._split(split, augment))

    @property
    def train_dataset(self) -> Datasets:
        """None if there is no such split, or if it is a stream."""
        return self._datasets_for(Role.TRAIN)

    @property
    def val_dataset(self) -> Datasets:
        """As `train_dataset`, or a dict for named sets."""
        return self._datasets_for(Role.VAL)

    @property
    def test_dataset(self) -> Datasets:
        """As `val_dataset`."""
        return self._datasets_for(Role.TEST)

    @property
    def predict_dataset(self) -> Datasets:
        """As `val_dataset`."""
        return self._datasets_for(Role.PREDICT)

    def first_batch(self, split: str = "train", **options: Any) -> Any:
        """A batch to look at, made in the caller with no cache, ranks or device. One rank alone may ask for it.

        Args:
            split: As for `dataloader`.
            **options: Other values for options that do not concern reading or splitting.

        Examples:
            >>> images, labels = data.first_batch(batch_size=4)
        """
        return next(iter(self._loader_for_a_look(split, **options)))

    def preview(self, split: str = "train", count: int = 16) -> Image.Image:
        """A PIL image of a batch as the model gets it, with its labels, captions and masks.

        Args:
            split: As for `dataloader`.
            count: How many samples to show.

        Examples:
            >>> data.preview().save("batch.png")
        """
        # Our own collate components may change the pictures, as Mix does; what others make could be anything.
        given = assembly.given_collate(self, split == Role.TRAIN)
        collate = given if type(given).__module__ == Collate.__module__ else Collate()
        collate = Detections() if self._split(split).table.has_objects else collate
        plain: dict[str, Any] = {
            "as_tuple": None,
            "rename": None,
            "train_collate_fn": collate,
            "eval_collate_fn": collate,
        }
        plain |= {"pack": False, "group_by_length": False}
        loader = self._loader_for_a_look(split, batch_size=count, eval_batch_size=count, **plain)
        return draw_batch(next(iter(loader)), loader.dataset)

    def model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """What the `processor` has put in a batch, without the data's own ids, texts and metadata.

        Args:
            batch: One of this module's.

        Examples:
            >>> loss = model(**data.model_inputs(batch)).loss
        """
        tables = [each for table in self.tables.values() for each in (table, *table.leaves.values())]
        own = {name for table in tables for name in table.columns} | set(self.extra_fields)
        return {name: value for name, value in batch.items() if name not in own}

    def state_dict(self) -> dict[str, Any]:
        """The class map, the place in the data, and what the data was. All are plain values."""
        return {**self._context.cursor.state_dict(self.catalogue), "unsaved": sorted(self._unsaved)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the checkpoint's class map, and unless the Trainer is only evaluating, its place in the data."""
        if not is_our_state(state_dict):
            return
        self._use_classes(state_dict["classes"])
        self._loaded_state, trainer = state_dict, self._context.trainer
        if trainer is None or trainer.state.fn == "fit":
            self._context.cursor.load_state_dict(state_dict)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **options: Any) -> Self:
        """The module that a checkpoint was trained with.

        Args:
            checkpoint_path: A path or URL.
            *args: As in Lightning.
            **options: Other values for options. Those that hold code, data or credentials must be given again.

        Examples:
            >>> data = ImageFolderDataModule.load_from_checkpoint("last.ckpt", train_transform=transform)
        """
        try:
            module: Self = super().load_from_checkpoint(checkpoint_path, *args, **options)
        except TypeError as error:
            if "required" not in str(error):
                raise
            raise OptionError(
                f"{error}, which the checkpoint does not hold. Give that to load_from_checkpoint."
            ) from None
        is_path = isinstance(checkpoint_path, str | os.PathLike)
        if module._loaded_state is None and is_path:  # Lightning hands over only what this very class saved
            for state in states_at(checkpoint_path)[:1]:
                module.load_state_dict(state)
        if missing := [name for name in (module._loaded_state or {}).get("unsaved", ()) if name not in options]:
            raise OptionError(
                f"The checkpoint does not hold {summarize(missing)}, which its module had. Give that again, as in "
                f"load_from_checkpoint(path, {missing[0]}=…), or give None to do without."
            )
        module._context.cursor = Cursor()  # the place in the data is for `fit(ckpt_path=…)` to restore
        return module

    def agree_with_ranks(self, anew: bool) -> None:
        """The Trainer calls this on every rank: take rank 0's seed, and compare the data, unless that has been done."""
        if anew:
            self._context.forget_agreement()
        self._context.agree(assembly.loader_config(self, True, None), self.catalogue.fingerprint)

    def teardown(self, stage: str | None = None) -> None:
        """End the workers, and list the samples that were skipped."""
        if self._context.trainer:
            self._loaded_state = None
        self._context.close_loaders()
        self.skipped.report()

    def on_exception(self, exception: BaseException) -> None:
        """Lightning skips `teardown` then."""
        self.teardown()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer" and value is not None:
            self._meet(value)
        super().__setattr__(name, value)

    def _meet(self, trainer: Any) -> None:
        """Lightning sets `trainer` before any hook of a run, even for a subclass that overrides them all."""
        if type(trainer).__module__.startswith("pytorch_lightning"):
            raise OptionError(
                "This Trainer is from the pytorch_lightning package, which cannot be mixed with lightning's modules. "
                "Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`."
            )
        self._context.attach(trainer, self)
        if trainer.state.fn == "fit" and self._context.has_trained and not self._context.is_nested:
            self._catalogue = None  # each fit takes the data as it is then
            self._context.has_trained = False

    def _split(self, name: str, augment: bool = True) -> Split:
        self._take_edited_hparams()
        splits = self.catalogue.splits
        if name in splits:
            return replace(splits[name], role=Role.VAL) if splits[name].training and not augment else splits[name]
        if name in (Role.VAL, Role.TEST) and not self.catalogue.with_role(Role(name)):
            raise DataError(f"{type(self).__name__} has no {name} split. Give {name} data, or set {name}_split.")
        raise DataError(f"{type(self).__name__} has no {name} split. {suggest(name, splits)}")

    def _loaders(self, role: Role) -> Loaders:
        splits = self.catalogue.with_role(role)
        if not any(split.set_name for split in splits):
            return self.dataloader(role.value)
        return {split.set_name or role.value: self.dataloader(split.name) for split in splits}

    def _datasets_for(self, role: Role) -> Datasets:
        splits = [split for split in self.catalogue.with_role(role) if split.stream is None]
        if not any(split.set_name for split in splits):
            return self._dataset(splits[0]) if splits else None
        return {split.set_name or role.value: self._dataset(split) for split in splits}

    def _dataset(self, split: Split) -> Samples:
        made = self._datasets.get((split.name, split.role))
        if made is None or made[0].table is not split.table or made[1].is_outdated:
            made = self._datasets[split.name, split.role] = split, self._samples(split)
        return made[1]

    def _samples(self, split: Split) -> Samples:
        modules, leaves, training = self.part_modules(), split.table.leaves, split.training
        recipes = {prefix: modules[prefix].default_recipe(leaf) for prefix, leaf in leaves.items()}
        buckets = assembly.bucket_sizes(self, split, next(iter(recipes.values())))
        output = assembly.output_format(self, split, self.catalogue, self.default_tuple(split), self.shows_ids)
        steps = assembly.user_steps(self, training) if split.table.parts else UserSteps()
        trained_on = self.tables[Role.TRAIN].leaves if Role.TRAIN in self.tables else {}
        parts = {
            prefix: assembly.part(
                modules[prefix],
                leaf,
                training,
                recipe=recipes[prefix],
                trained_on=trained_on.get(prefix),
                buckets=buckets,
                output=None if steps.sample_transforms else output,
                collate=self._collate(training),
            )
            for prefix, leaf in leaves.items()
        }
        if split.stream and INDEX in self.extra_fields:
            raise OptionError('The samples of a stream have no "index". Their id has their place in it.')
        parts, kept = assembly.one_row_per_image(split, parts, modules)
        table = split.table if kept is None else split.table.select(kept)
        dataset = Samples(table, parts, output, steps, assembly.tokenizer_of(list(modules.values())), kept)
        return assembly.with_buckets(self, dataset, buckets, training)

    def _collate(self, training: bool) -> Any:
        collate = assembly.given_collate(self, training)
        return (
            collate.for_split(training, self.num_classes, self.ignore_index)
            if isinstance(collate, Collate)
            else collate
        )

    def _loader_arguments(self, split: Split) -> tuple[Any, ...]:
        split = self._under_the_checkpoint(split)
        dataset, training = self._dataset(split), split.training
        if split.table.images and LABEL in (dataset.output.as_tuple or ()) and LABEL not in split.table.columns:
            raise DataError(
                f"The {split.name} images, such as {split.table.id(0)!r}, have no labels. Put them in a folder for "
                "each class, or set as_tuple=None to do without."
            )
        if split.stream and any(part.programs[0].mosaic for part in dataset.parts.values()):
            raise OptionError("Mosaic draws from the whole training set, which a stream does not allow.")
        config = assembly.loader_config(self, training, assembly.cache_config(self, self.catalogue))
        given, unfinished = self._collate(training), None
        collate = (self._process(split) or self.default_collate()) if given is None else given
        plan = self._plan(split, dataset, config, collate)
        if isinstance(collate, Detections):
            collate = replace(collate, bare=self.as_tuple == "auto" and split.role is not Role.PREDICT)
        if self.normalize_on_device:
            keeps_images = type(collate) is Collate or getattr(collate, "target_format", None) == "torchvision"
            dataset, unfinished = stopping_at_bytes(dataset, collated_by_user=not keeps_images)
        shared = not training and self.collate_fn is not None and self.eval_collate_fn is None
        return split, self.catalogue, plan, BatchMaker(dataset, collate, config.skip, shared, unfinished), self._context

    def _plan(self, split: Split, dataset: Samples, config: LoaderConfig, collate: object) -> Plan:
        if split.stream:
            for name in (name for name in _NEED_A_LENGTH if split.training and not self.is_default(name)):
                raise OptionError(f"A stream can only be read in order, so it takes no {name}.")
            return StreamPlan(config, split.stream)
        if not split.training:
            return TablePlan(config, evaluation_order(dataset))
        weights = self.default_weights(dataset.table)
        return TablePlan(config, training_order(self, self.part_modules(), dataset, weights, collate))

    def _process(self, split: Split) -> Process | None:
        """The collation, if there is a processor."""
        if self.encoder is None:
            return None
        text_is_prompt = self.text_is_prompt()
        for leaf in split.table.leaves.values():
            check_texts(leaf, self.encoder, split.training, text_is_prompt)
        if self.prompt_dropout and self.encoder.writes_answers and not text_is_prompt:
            raise OptionError("prompt_dropout would blank the captions that the model is to learn. Leave it out.")
        encoder, budget = self.encoder, None
        if split.training and self.pack:
            check_packable(encoder)
            budget = int(self.max_length or 0) if self.pack is True else self.pack
            encoder = replace(encoder, max_length=self.max_length and min(self.max_length, budget - spacers(encoder)))
        return Process(encoder=encoder, role=split.role, text_is_prompt=text_is_prompt, budget=budget)

    def _under_the_checkpoint(self, split: Split) -> Split:
        """With the class map of a checkpoint that is evaluated, which must not have been trained on these samples."""
        trainer = self._context.trainer
        if self._loaded_state is None:  # Lightning hands over only state that a module of this very class saved
            for state in self._context.evaluated_states()[:1]:
                self.load_state_dict(state)
        split = replace(split, table=self.tables[split.name])
        is_resuming = trainer.state.fn == "fit" if trainer else self.on_data_change == "restart_epoch"
        is_scored = Role.of(split.name) in (Role.VAL, Role.TEST)
        if self._loaded_state and is_scored and not is_resuming and not self.allow_trained_samples:
            check_not_trained_on(split, self.catalogue, self._loaded_state)
        return split

    def _loader_for_a_look(self, split: str, **options: Any) -> SplitLoader:
        alone = {"rank": 0, "world_size": 1, "num_workers": 0, "drop_last": False, "cache": False, "cache_dir": None}
        twin = self.with_options(**{**alone, "pin_memory": False, "normalize_on_device": False, **options})
        vars(twin).update(_catalogue=self.catalogue, _loaded_state=None)  # a copy of our own, so it need not read again
        loader = twin.dataloader(split)
        loader.announces = False
        return loader

    def _option_changed(self, name: str) -> None:
        self._datasets = {}
        super()._option_changed(name)

    def __copy__(self) -> Self:
        twin = Reading.__new__(type(self))
        fresh = {"trainer": None, "_context": TrainerContext(), "_hparams": copy.copy(self.hparams)}
        twin.__setstate__(self.__getstate__() | fresh)
        twin.skipped.allowed = self.skipped.allowed
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank reads the data again, which maps its indexes instead of copying them."""
        return {**self.__dict__, "_catalogue": None, "_datasets": {}, "_is_setting_up": False, "_is_reading": False}
