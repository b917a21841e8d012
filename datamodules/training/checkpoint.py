"""Our state in a checkpoint, whichever module or loader saved it, and what it says about evaluating other data."""

import os
import pickle
from collections.abc import Mapping
from glob import glob
from typing import Any

import fsspec
import torch

from datamodules.errors import ResumeError, summarize
from datamodules.splits.catalogue import Catalogue
from datamodules.splits.fingerprint import is_resplit
from datamodules.splits.trained import is_subset, trained_among
from datamodules.system.files import PathLike
from datamodules.table.split import Split
from datamodules.training.cursor import is_our_state
from datamodules.training.fit_loop import loader_states

WRAPPED_STATES = "datamodules_wrapped_loaders"  # of loaders that Lightning cannot ask, since they lie within others

_BESIDE_SHARDS = ("meta.pt", "*/*model_states.pt")  # where FSDP and DeepSpeed keep all but the weights


def states_in(checkpoint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A module's, or else those of the training loaders."""
    of_loaders = [*loader_states(checkpoint), *checkpoint.get(WRAPPED_STATES, ())]
    return list(filter(is_our_state, checkpoint.values())) or list(filter(is_our_state, of_loaders))


def states_at(path: PathLike) -> list[Mapping[str, Any]]:
    """From a checkpoint that a Trainer has just loaded without showing it to any callback. No weights are kept."""
    path = os.fspath(path)
    if os.path.isdir(path):
        found = [
            os.path.join(path, each) for pattern in _BESIDE_SHARDS for each in sorted(glob(pattern, root_dir=path))
        ]
        if not found:
            raise ResumeError(f"Cannot look up the classes of {path}. Load its weights into the model yourself.")
        path = found[0]
    with fsspec.open(path, expand=False) as file:
        try:
            return states_in(torch.load(file, "meta", weights_only=True))
        except pickle.UnpicklingError:  # so the Trainer was told to trust it
            file.seek(0)
            return states_in(torch.load(file, "meta", weights_only=False))


def check_not_trained_on(split: Split, catalogue: Catalogue, state: Mapping[str, Any]) -> None:
    then, now = state["data"], catalogue.fingerprint
    if then.get(split.name, {}).get("ids") == now[split.name]["ids"] and not any(
        map(is_subset, split.table.leaves.values())
    ):
        return  # as in training
    if state.get("trained") is None:  # a checkpoint from 0.1.0
        found = "" if not is_resplit(then, now) else "samples"
    else:
        ids = trained_among(split.table, state["trained"])
        found = f"samples, such as {summarize(ids[:3])}," if ids else ""
    if found:
        raise ResumeError(
            f"The {split.name} split has {found} that the checkpoint was trained on, because the data is split "
            "otherwise now. Give the options and the data of its run; a split_file keeps a split as files are added. "
            "To score them all the same, set allow_trained_samples=True."
        )
