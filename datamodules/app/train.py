"""The training entry: fit, test or predict."""

import argparse
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig

from datamodules.app.config import CONFIGS, RUN_FOLDER, instantiate, lenient, redacted, short_errors
from datamodules.app.model_choice import load_checkpoint, make_model
from datamodules.errors import OptionError, suggest
from datamodules.modules.base import DataModule
from datamodules.system.files import absolute
from datamodules.table.split import Role
from datamodules.training.predictions import PredictionWriter

TASKS = ("fit", "validate", "test", "predict")


def main(command: Sequence[str] = ()) -> None:
    """`command` is what stands between the program's name and the overrides."""
    arguments = sys.argv[1 + len(command) :]
    sys.argv[1:] = lenient(arguments)
    warnings.filterwarnings("ignore", ".*LeafSpec|Total length of `list`")  # Lightning's, with nothing for a user to do

    def job(config: DictConfig) -> float | None:
        with short_errors(), _one_job(command, arguments, config.output_dir):
            return _for_sweepers(run(config), config.optimized_metric)

    # Python 3.14's argparse checks each help text as it is added, and one of Hydra 1.3's is no string.
    with mock.patch.object(argparse.ArgumentParser, "_check_help", create=True):
        hydra.main(str(CONFIGS), "train", version_base="1.3")(job)()


def _for_sweepers(metrics: Mapping[str, float], name: str | None) -> float | None:
    if name is not None and name not in metrics:
        raise OptionError(f"optimized_metric is {name!r}, which the run did not log. {suggest(name, metrics)}")
    return metrics.get(name or "val/loss")


def run(config: DictConfig) -> dict[str, float]:
    """Do the config's task, and return the metrics."""
    if config.task not in TASKS:
        raise OptionError(f"task cannot be {config.task!r}. {suggest(config.task, TASKS)}")
    if config.task != "fit" and not config.ckpt_path:
        raise OptionError(f"task={config.task} needs a checkpoint: add ckpt_path=…")
    seed_everything(config.seed, verbose=False)
    output = absolute(config.output_dir)
    checkpoint = load_checkpoint(config.ckpt_path) if config.ckpt_path else {}
    data: DataModule = instantiate(config.data)
    with _logging_to(output):
        model = make_model(config.model, data, checkpoint, training=config.task == "fit")
        if config.task == "validate" and isinstance(data, DataModule) and not data.catalogue.with_role(Role.VAL):
            data.dataset("val")  # Lightning would validate on nothing, and say nothing
        trainer = _trainer(config, data, output)
        rank_zero_only(Path.write_text)(output / "config.yaml", redacted(config))
        if config.task == "predict":
            trainer.predict(model, data, return_predictions=False, ckpt_path=config.ckpt_path)
            return {}
        quietly = {} if config.task == "fit" else {"verbose": False}
        getattr(trainer, config.task)(model, datamodule=data, ckpt_path=config.ckpt_path, **quietly)
        metrics = dict(trainer.callback_metrics)
        saver = trainer.checkpoint_callback
        best = getattr(saver, "best_model_path", None) or None
        if config.task == "fit" and isinstance(data, DataModule) and data.catalogue.with_role(Role.TEST):
            trainer.test(model, data, ckpt_path=best, verbose=False)
            metrics |= trainer.callback_metrics
    results = {name: float(value) for name, value in sorted(metrics.items())}
    if trainer.is_global_zero:
        (output / "metrics.json").write_text(json.dumps(results, indent=1))
        print("", *(f"{name:<20}{value:.4f}" for name, value in results.items()), sep="\n")
        print(f"Best checkpoint: {best}\n" if best else "", f"Output: {output}", sep="")
    return results


def _trainer(config: DictConfig, data: DataModule, output: Path) -> Trainer:
    callbacks = [instantiate(each) for each in (config.get("callbacks") or {}).values() if each]
    if isinstance(data, DataModule) and not data.catalogue.with_role(Role.VAL):
        watchers = ModelCheckpoint | EarlyStopping
        callbacks = [
            each for each in callbacks if not (isinstance(each, watchers) and str(each.monitor).startswith("val"))
        ]
    if config.task == "predict":
        path = Path(config.predictions)
        has_objects = isinstance(data, DataModule) and any(table.has_objects for table in data.tables.values())
        callbacks.append(PredictionWriter(path.with_suffix(".json") if has_objects else path))
    loggers = [instantiate(each) for each in (config.get("logger") or {}).values() if each]
    trainer: Trainer = instantiate(
        config.trainer, callbacks=callbacks, logger=loggers or False, default_root_dir=output
    )
    return trainer


@contextmanager
def _logging_to(output: Path) -> Iterator[None]:
    handler: logging.Handler = logging.NullHandler()
    if not getattr(rank_zero_only, "rank", 0):
        output.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(output / "data.log", encoding="utf-8")
    logging.getLogger("datamodules").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("datamodules").removeHandler(handler)
        handler.close()


@contextmanager
def _one_job(command: Sequence[str], arguments: list[str], output: Any) -> Iterator[None]:
    """Lightning starts other ranks by running the command line again, so that must name this job alone, not a sweep."""
    argv, environment = list(sys.argv), dict(os.environ)
    flags = ("-cd", "--config-dir", "-cp", "--config-path", "-cn", "--config-name")
    pairs = zip(["", *arguments], arguments, strict=False)
    kept = [each for before, each in pairs if before in flags or each.partition("=")[0] in flags]
    sys.argv[1:] = [*command, *kept, *HydraConfig.get().overrides.task]
    os.environ[RUN_FOLDER] = str(output)
    try:
        yield
        if "LOCAL_RANK" not in environment and "SLURM_PROCID" not in environment and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()  # the sweep's next job launches ranks of its own
    finally:
        sys.argv[:] = argv
        os.environ.clear()
        os.environ.update(environment)
