"""Classification, multi-label classification and regression."""

from functools import partial
from typing import Any

import torchvision
from torch import Tensor
from torch.nn import functional
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import BinaryF1Score, MulticlassAccuracy

from datamodules.app.models.base import Batch, ReferenceModel, fields, small_cnn
from datamodules.errors import OptionError, suggest
from datamodules.system.optional import require
from datamodules.table.fields import IMAGE, LABEL


class Classifier(ReferenceModel):
    """`backbone` is "cnn", the name of a torchvision model, or "timm/" and the name of a timm model."""

    needs = LABEL

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        target: str = "class",
        backbone: str = "cnn",
        pretrained: bool = False,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        metrics: dict[str, Any] = {
            "class": {"accuracy": partial(MulticlassAccuracy, max(2, num_classes), average="micro")},
            "multilabel": {"f1": BinaryF1Score},
            "regression": {"mean_error": MeanAbsoluteError},
        }
        super().__init__(metrics[target])
        self.save_hyperparameters()
        self.target, self.takes_colour = target, backbone != "cnn"
        self.net = (
            small_cnn(in_channels, num_classes) if backbone == "cnn" else _backbone(backbone, num_classes, pretrained)
        )

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.net((images.expand(-1, 3, -1, -1) if self.takes_colour else images).to(self.dtype))
        scores: Tensor = outputs[0] if isinstance(outputs, tuple) else outputs  # Inception adds auxiliary ones
        return scores

    def score(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        outputs, labels = self(batch[IMAGE]), batch[LABEL]
        if self.target == "regression":
            labels = labels.view_as(outputs).to(outputs.dtype)
            return functional.mse_loss(outputs, labels), (outputs.detach(), labels)
        if self.target == "multilabel":
            return functional.binary_cross_entropy_with_logits(outputs, labels), (outputs > 0, labels > 0.5)
        # MixUp's labels are probabilities.
        return functional.cross_entropy(outputs, labels), (
            outputs.argmax(1),
            labels.argmax(1) if labels.ndim > 1 else labels,
        )

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        outputs = self(fields(batch)[IMAGE]).double()
        if self.target == "regression":
            return {"prediction": outputs.squeeze(1)}
        names = self.trainer.datamodule.classes or [str(index) for index in range(outputs.shape[1])]  # type: ignore[attr-defined]
        if self.target == "multilabel":
            chosen = [
                "|".join(name for name, score in zip(names, row, strict=True) if score > 0) for row in outputs.tolist()
            ]
            return {"class": chosen, "confidence": outputs.abs().sigmoid().amin(1).round(decimals=4)}
        confidence, indices = outputs.softmax(1).max(1)
        return {"class": [names[index] for index in indices.tolist()], "confidence": confidence.round(decimals=4)}


def _backbone(name: str, num_classes: int, pretrained: bool) -> Any:
    if name.startswith("timm/"):
        return require("timm", name).create_model(name.removeprefix("timm/"), pretrained, num_classes=num_classes)
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise OptionError(f"Torchvision has no classifier {name!r}. {suggest(name, known)}")
    net = torchvision.models.get_model(name, num_classes=num_classes)
    if pretrained:
        weights, own = torchvision.models.get_model_weights(name).DEFAULT.get_state_dict(), net.state_dict()
        # All but the head, whose shape differs.
        net.load_state_dict(
            {key: each for key, each in weights.items() if key in own and each.shape == own[key].shape}, strict=False
        )
    return net
