"""Hydra's side of the commands: where the configs are, and how a user's mistakes are reported."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException, InstantiationException
from lightning.fabric.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from datamodules.errors import DataModulesError, OptionError
from datamodules.system.retry import without_secrets

RUN_FOLDER = "DATAMODULES_RUN_FOLDER"  # tells the ranks that Lightning launches

CONFIGS = Path(__file__).parents[1] / "configs"


def _run_folder(default: str) -> str:
    """Only the first rank makes a folder, since each would put its own start time in the name."""
    rank = next((os.environ[name] for name in ("RANK", "SLURM_PROCID", "NODE_RANK") if name in os.environ), "0")
    return os.environ.get(RUN_FOLDER) or (default if rank == "0" else ".")


OmegaConf.register_new_resolver("run_folder", _run_folder, replace=True)


def lenient(arguments: Sequence[str]) -> list[str]:
    """Let `data.x=1` set an argument that no YAML file lists; the class that gets it checks the name."""
    return [re.sub(r"^\+?(?=(data|model|trainer)\.[\w.]+=)", "++", each) for each in arguments]


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    extra = [f"hydra.searchpath=['file://{Path(config_dir).absolute()}']"] if config_dir else []
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return hydra.compose("train", [*lenient(overrides), *extra])


def instantiate(config: Any, **arguments: Any) -> Any:
    try:
        return hydra.utils.instantiate(config, _convert_="all", **arguments)
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, DataModulesError | MissingMandatoryValue):
            raise cause from None
        raise OptionError(f"Cannot make {config.get('_target_', 'the config')}: {cause}") from cause


def redacted(config: DictConfig) -> str:
    """The config as YAML, without credentials."""

    def clean(key: Any, value: Any) -> Any:
        if key in ("storage_options", "token") and value:
            return "(left out)"
        if isinstance(value, dict):
            return {name: clean(name, each) for name, each in value.items()}
        if isinstance(value, list):
            return [clean(None, each) for each in value]
        return without_secrets(value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(clean(None, OmegaConf.to_container(config)))


@contextmanager
def short_errors() -> Iterator[None]:
    """End with a message instead of a traceback, unless HYDRA_FULL_ERROR=1 asks for it."""
    try:
        yield
    except (DataModulesError, HydraException, OmegaConfBaseException, MisconfigurationException, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        message = str(error)
        if isinstance(error, MissingMandatoryValue):
            message = f"{error.full_key} has no value. Give it one, as in {error.full_key}=…"
        sys.exit(f"Error: {without_secrets(message)}")
