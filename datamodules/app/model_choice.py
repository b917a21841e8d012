"""Making the model: sized for the data, or as a checkpoint describes it."""

import inspect
import pickle
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import hydra
import numpy as np
import torch
from lightning.pytorch import LightningModule
from omegaconf import DictConfig, OmegaConf

from datamodules.app import models
from datamodules.app.config import instantiate
from datamodules.decode.masks import MaskFormat, unpack
from datamodules.errors import OptionError
from datamodules.modules.base import DataModule
from datamodules.system.files import absolute
from datamodules.system.progress import track
from datamodules.table.fields import IMAGE, LABEL, MASK
from datamodules.table.split import Role
from datamodules.training.checkpoint import states_in


def load_checkpoint(path: str) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(absolute(path), "cpu", mmap=True, weights_only=True)
    except FileNotFoundError:
        raise OptionError(f"There is no checkpoint at {absolute(path)}. Check ckpt_path.") from None
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise OptionError(f"{path} cannot be read as a checkpoint: {str(error).splitlines()[0]}") from None
    return {**checkpoint, "data_state": next(iter(states_in(checkpoint)), {})}


def make_model(config: DictConfig, data: DataModule, checkpoint: Mapping[str, Any], training: bool) -> LightningModule:
    """Arguments that the config leaves out or null come from the checkpoint, or else from the data."""
    settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    settings = {name: value for name, value in settings.items() if value is not None}
    saved = checkpoint.get(models.CHECKPOINT_KEY)
    if saved and isinstance(data, DataModule):
        _follow_preprocessing(data, saved)
        if not training:
            data.load_state_dict(checkpoint["data_state"])
    facts = _Facts(data, training)
    if "_target_" not in settings:
        # Only our own classes: a checkpoint must not be able to name code to run.
        kind = saved["model"] if saved and saved["model"] in models.__all__ else facts.model_name
        settings["_target_"] = f"{models.__name__}.{kind}"
    parameters = inspect.signature(hydra.utils.get_object(settings["_target_"])).parameters
    if saved and settings["_target_"].endswith(f".{saved['model']}"):
        settings = {
            **checkpoint["hyper_parameters"],
            **settings,
            **({"pretrained": False} if "pretrained" in parameters else {}),
        }
    wanted = [name for name in parameters if name not in settings and isinstance(getattr(_Facts, name, None), property)]
    model: LightningModule = instantiate(OmegaConf.create(settings), **{name: getattr(facts, name) for name in wanted})
    return model


def _follow_preprocessing(data: DataModule, saved: Mapping[str, Any]) -> None:
    if data.eval_transform is None and data.train_transform is None:
        if saved.get("own_transform"):
            raise OptionError(
                "The checkpoint was trained with other transforms than the default, which it does not hold. Give the "
                "same transform=, or data.train_transform or data.eval_transform, as in the config.yaml of its run."
            )
        if data.image_size is None:
            data.image_size = saved["image_size"]


class _Facts:
    """Each property is an argument that a model may ask for."""

    def __init__(self, data: DataModule, training: bool) -> None:
        self._data, self._training = data, training

    @cached_property
    def _split(self) -> str:
        return "train" if self._training else self._data.catalogue.with_role(Role.PREDICT)[0].name

    @cached_property
    def _batch(self) -> Mapping[str, Any]:
        return models.fields(self._data.first_batch(self._split))

    @cached_property
    def model_name(self) -> str:
        if self._data.tables[self._split].has_objects:
            if self._data.target_format != "torchvision":
                raise OptionError(
                    "The reference detector takes torchvision's targets. Name your own in model._target_."
                )
            return models.Detector.__name__
        if models.has_views(self._batch.get(IMAGE)):
            return models.SimCLR.__name__
        kinds = models.Segmenter, models.ImageToImage, models.Classifier, models.Contrastive
        suitable = [kind.__name__ for kind in kinds if kind.needs in self._batch]
        if IMAGE not in self._batch or not suitable:
            raise OptionError(
                f"No reference model suits batches of {list(self._batch)}. Map a label, text or mask in data.columns, "
                "or name your own model in model._target_."
            )
        return suitable[0]

    @property
    def in_channels(self) -> int:
        images = self._batch[IMAGE][0] if models.has_views(self._batch[IMAGE]) else self._batch[IMAGE]
        if not isinstance(images, torch.Tensor) or images.ndim != 4:
            raise OptionError(
                "The images do not stack into one tensor. End the transform in a fixed size and a tensor."
            )
        return int(images.shape[1])

    @property
    def target(self) -> str:
        if LABEL not in self._batch:
            raise OptionError(f"A classifier needs labels, but the batches have only {list(self._batch)}.")
        if self._data.tables[self._split].class_indices is not None or not self._batch[LABEL].is_floating_point():
            return "class"
        return "multilabel" if self._data.classes else "regression"

    @property
    def num_classes(self) -> int:
        data = self._data
        if data.num_classes:
            return data.num_classes
        if any(MASK in leaf.images for leaf in data.tables[self._split].leaves.values()):
            return self._mask_classes()
        if self.target == "class":
            raise OptionError("The classes of this data cannot be counted. Set model.num_classes or data.classes.")
        return int(self._batch[LABEL][0].numel())

    @property
    def ignore_index(self) -> int:
        return self._data.ignore_index

    def _mask_classes(self) -> int:
        masks = MaskFormat.of(self._data)
        ids = {id for _, id in masks.ids}
        if ids:
            return max(ids - {masks.ignore_index}, default=0) + 1
        leaves = [leaf for table in self._data.tables.values() for leaf in table.leaves.values()]
        for column in {id(column): column for leaf in leaves if (column := leaf.images.get(MASK))}.values():
            for row in track(range(len(column)), "Counting the masks' classes (model.num_classes skips this)"):
                with suppress(OSError, ValueError):  # loading will report it
                    ids.update(np.unique(unpack(masks.decode(column.read(row)).pixels)).tolist())
        return max(ids - {masks.ignore_index}, default=0) + 1
