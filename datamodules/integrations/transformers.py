"""Hugging Face's Trainer, fed by a module."""

import inspect
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from lightning.fabric.utilities.data import sized_len
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from datamodules.errors import OptionError, ResumeError
from datamodules.integrations.accelerate import AccelerateLoader
from datamodules.language.encoders import IGNORED
from datamodules.modules.base import DataModule
from datamodules.system.files import replacing
from datamodules.table.fields import IMAGE, LABEL, MASK
from datamodules.table.split import Role

STATE_FILE = "datamodules.json"
_MODEL_NAMES = {IMAGE: "pixel_values", LABEL: "labels", MASK: "labels"}
_BATCH_SIZES = {"batch_size": "per_device_train_batch_size", "eval_batch_size": "per_device_eval_batch_size"}


class Trainer(transformers.Trainer):
    """Takes a module in place of the datasets and the collator. List it first to mix it with a subclass of theirs.

    Args:
        model: As in `transformers`.
        args: Likewise. A batch size may be set here or on the module.
        data: Any of this package's DataModules. `evaluate` and `predict` take the name of a split.
        **arguments: Those of `transformers.Trainer`.

    Examples:
        >>> Trainer(model, TrainingArguments("run"), data=data).train(resume_from_checkpoint=True)
    """

    def __init__(self, model: Any = None, args: Any = None, *, data: DataModule, **arguments: Any) -> None:
        args = args or transformers.TrainingArguments()
        _agree_on_batch_sizes(data, args)
        if data.as_tuple == "auto" and not any(table.has_objects for table in data.tables.values()):
            data.as_tuple = None
        if data.seed is None:
            data.seed = args.seed if args.data_seed is None else args.data_seed
        sets = {split.set_name: split.name for split in data.catalogue.with_role(Role.VAL)}
        super().__init__(model, args, eval_dataset=sets.get("", sets or None), **arguments)
        self.data, self._losses = data, torch.zeros(2)
        self.add_callback(_Saver(data))

    def get_train_dataloader(self) -> AccelerateLoader:
        loader, args = self._loader("train"), self.args
        if args.max_steps <= 0:
            loader.loader.planned_passes = args.num_train_epochs
        elif steps := sized_len(loader):
            loader.loader.planned_passes = args.max_steps * args.gradient_accumulation_steps / steps
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> AccelerateLoader:
        sets = self.eval_dataset if isinstance(self.eval_dataset, Mapping) else {}
        return self._loader(sets.get(eval_dataset, eval_dataset) or "val")

    def get_test_dataloader(self, test_dataset: Any) -> AccelerateLoader:
        return self._loader(test_dataset)

    def train(self, resume_from_checkpoint: Any = None, **arguments: Any) -> Any:  # type: ignore[override]
        """A checkpoint goes on with the next unseen sample."""
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        if folder and not self.args.ignore_data_skip:
            _load_state(self.data, self.args, Path(folder, STATE_FILE))
        try:
            return super().train(resume_from_checkpoint, **arguments)
        finally:
            self.data.teardown()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint keeps the weights' present names. Under their old ones, a resume would load none of LLaVA's."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if _internal_call and isinstance(model, transformers.PreTrainedModel):
            vars(model)["save_pretrained"] = partial(model.save_pretrained, save_original_format=False)
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            vars(model).pop("save_pretrained", None)

    def evaluation_loop(self, dataloader: Any, *positional: Any, **arguments: Any) -> Any:
        """The loss is the mean over all labels. The Trainer's own is over batches, and so changes with the ranks."""
        self._losses = torch.zeros(2, dtype=torch.float64)
        self.gather_function = self.accelerator.gather_for_metrics
        across_devices, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            output = super().evaluation_loop(dataloader, *positional, **arguments)
        finally:
            self.args.average_tokens_across_devices = across_devices
        total, count = self.accelerator.reduce(self._losses.float().to(self.args.device), "sum").tolist()
        if count and output.metrics is not None:
            output.metrics[f"{arguments.get('metric_key_prefix', 'eval')}_loss"] = total / count
        return output

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **arguments: Any) -> Any:
        labels = inputs.get("labels")
        is_ids = isinstance(labels, torch.Tensor) and not labels.is_floating_point()
        count = int((labels != IGNORED).sum()) if is_ids else find_batch_size(inputs) or 1
        loss, outputs, labels = super().prediction_step(model, inputs, *positional, **arguments)
        if isinstance(outputs, tuple) and any(map(_has_gaps, outputs)):  # as LLaVA's have, which cannot be gathered
            outputs = tuple(each for each in outputs if not _has_gaps(each))
            outputs = outputs[0] if len(outputs) == 1 else outputs
        if loss is not None:
            self._losses += torch.tensor([float(loss) * count, count])
        return loss, outputs, labels

    def _loader(self, split: Any) -> AccelerateLoader:
        if not isinstance(split, str):
            raise OptionError('Name a split of the module, as in trainer.predict("test").')
        model = self.accelerator.unwrap_model(self.model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        loader: AccelerateLoader = self.accelerator.prepare(_ModelInputs(self.data, self.accelerator, split, model))
        return loader


class _ModelInputs(AccelerateLoader):
    """Gives fields the names that models know, and leaves out ids, texts and metadata."""

    def __init__(self, data: DataModule, accelerator: Any, split: str, model: Any) -> None:
        super().__init__(data, accelerator, split)
        self._parameters = set(inspect.signature(model.forward).parameters)

    def placed(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise OptionError("The Trainer needs batches that are dicts. Set as_tuple=None.")
        inputs = self._data.model_inputs(batch) | {name: batch[name] for name in batch if name in self._parameters}
        renamed = {theirs: batch[ours] for ours, theirs in _MODEL_NAMES.items() if ours in batch.keys() - inputs.keys()}
        return {name: value for name, value in renamed.items() if name in self._parameters} | inputs


class _Saver(transformers.TrainerCallback):
    def __init__(self, data: DataModule) -> None:
        self._data = data

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            with replacing(Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", STATE_FILE)) as path:
                path.write_text(json.dumps({"state": self._data.state_dict(), "step": _step_of(args)}))


def _has_gaps(output: Any) -> bool:
    members = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return output is None or any(map(_has_gaps, members))


def _step_of(args: Any) -> list[int]:
    return [args.world_size, args.per_device_train_batch_size, args.gradient_accumulation_steps]


def _load_state(data: DataModule, args: Any, path: Path) -> None:
    remedy = "set ignore_data_skip=True to start its epoch again"
    if not path.exists():
        raise ResumeError(f"{path} is missing, so the checkpoint's place in the data is unknown; {remedy}.")
    saved = json.loads(path.read_text())
    if saved["step"] != _step_of(args):
        raise ResumeError(
            f"The checkpoint's ranks, batch size and accumulation are {saved['step']}, and the Trainer finds its "
            f"place by counting steps. Keep those, or {remedy}."
        )
    data.load_state_dict(saved["state"])


def _agree_on_batch_sizes(data: DataModule, args: Any) -> None:
    for ours, theirs in _BATCH_SIZES.items():
        size = getattr(args, theirs)
        is_set = size != getattr(transformers.TrainingArguments, theirs)
        if data.is_given(ours) and is_set and size != getattr(data, ours):
            raise OptionError(f"The module has {ours}={getattr(data, ours)}, but {theirs} is {size}. Set one of them.")
        if is_set or not (data.is_given(ours) or data.is_given("batch_size")):
            setattr(data, ours, size)
        setattr(args, theirs, getattr(data, ours) or data.batch_size)
