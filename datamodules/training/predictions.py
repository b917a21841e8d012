"""Predictions from all ranks, in one file."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.errors import OptionError
from datamodules.system.files import PathLike, absolute, replacing, write_csv
from datamodules.table.fields import ID
from datamodules.training.coco_results import are_detections, coco_results
from datamodules.training.context import data_ranks

log = logging.getLogger(__name__)


class PredictionWriter(Callback):
    """Writes a row for each sample: its id, and what `predict_step` returned for it.

    That is a tensor or a list with a value for each sample, or a dict of those. Named sets add the column `set`.

    A path that ends in .json gets COCO's results instead. `predict_step` then returns a dict for each image, as
    torchvision's detectors do: `boxes` as XYXY in the pixels of the batch's image, `labels`, `scores`, and perhaps
    `masks` and `keypoints`.

    Args:
        path: The file, which rank 0 writes with the rows of all ranks.

    Examples:
        >>> Trainer(callbacks=[PredictionWriter("predictions.csv")]).predict(model, data)
    """

    def __init__(self, path: PathLike) -> None:
        self.path = absolute(path)
        self._is_coco = self.path.suffix.lower() == ".json"
        self._rows: list[tuple[int, int, dict[str, Any]]] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._is_coco:
            loaders = trainer.predict_dataloaders
            if isinstance(loaders, Mapping):
                raise OptionError("COCO's results are those of one set. Predict on the named sets one at a time.")
            results = coco_results(outputs, batch, loaders.dataset.table)  # type: ignore[union-attr]
            self._rows += [(dataloader_idx, batch_idx, each) for each in results]
            return
        if are_detections(outputs) and len(outputs):
            raise OptionError("Detections are written as COCO's results. Give PredictionWriter a .json path.")
        columns = dict(outputs) if isinstance(outputs, Mapping) else {"prediction": outputs}
        if isinstance(batch, Mapping) and ID in batch:
            columns = {ID: batch[ID], **columns}
        if isinstance(loaders := trainer.predict_dataloaders, Mapping):
            columns["set"] = [list(loaders)[dataloader_idx]] * len(next(iter(columns.values())))
        values = [each.tolist() if isinstance(each, torch.Tensor) else each for each in columns.values()]
        if len({len(each) if isinstance(each, list | tuple) else -1 for each in values} | {len(values[0])}) > 1:
            raise OptionError("PredictionWriter needs predict_step to return a value for each sample of the batch.")
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))
        self._rows += [(dataloader_idx, batch_idx, row) for row in rows]

    def on_predict_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        ranks = data_ranks(trainer)
        by_rank, self._rows = dict(ranks.gather((ranks.rank, self._rows))), []  # tensor-parallel processes share one
        gathered = [by_rank[rank] for rank in sorted(by_rank)]
        # Step by step, and rank by rank within a step, is the data's own order.
        rows = [row for *_, row in sorted((each for rank in gathered for each in rank), key=lambda each: each[:2])]
        if trainer.is_global_zero and self._is_coco:
            with replacing(self.path) as partial:
                partial.write_text(json.dumps(rows))
            log.info("Wrote %s detections to %s", f"{len(rows):,}", self.path)
        elif trainer.is_global_zero and rows:
            if ID not in rows[0]:
                rows = [{ID: number, **row} for number, row in enumerate(rows)]
            write_csv(self.path, list(rows[0]), (row.values() for row in rows))
            log.info("Wrote %s predictions to %s", f"{len(rows):,}", self.path)
