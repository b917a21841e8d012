"""Models with an output for each pixel."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional
from torchmetrics.classification import MulticlassJaccardIndex

from datamodules.app.models.base import Batch, ReferenceModel, convolution
from datamodules.table.fields import CONDITIONING, IMAGE, MASK


class TinyUNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 16) -> None:
        super().__init__()
        self.fine = convolution(inputs, width, stride=2)
        self.coarse = nn.Sequential(convolution(width, 2 * width, stride=2), convolution(2 * width, width))
        self.head = nn.Sequential(convolution(width, width), nn.Conv2d(width, outputs, 1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        joined = fine + functional.interpolate(self.coarse(fine), fine.shape[-2:], mode="bilinear")
        outputs: Tensor = functional.interpolate(self.head(joined), images.shape[-2:], mode="bilinear")
        return outputs


class Segmenter(ReferenceModel):
    needs = MASK

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        ignore_index: int = 255,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__({"iou": partial(MulticlassJaccardIndex, max(2, num_classes), ignore_index=ignore_index)})
        self.save_hyperparameters()
        self.net, self.ignore_index = TinyUNet(in_channels, num_classes), ignore_index

    def score(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs = self.net(batch[IMAGE].to(self.dtype))
        losses = functional.cross_entropy(outputs, batch[MASK], ignore_index=self.ignore_index, reduction="none")
        return losses.mean(), (outputs.argmax(1), batch[MASK])


class ImageToImage(ReferenceModel):
    """Predicts the image from its conditioning image."""

    needs = CONDITIONING

    def __init__(self, in_channels: int = 3, lr: float = 3e-3, weight_decay: float = 0.01) -> None:
        super().__init__({})
        self.save_hyperparameters()
        self.net = TinyUNet(3, in_channels)

    def score(self, batch: Batch) -> tuple[Tensor, None]:
        return functional.mse_loss(self.net(batch[CONDITIONING]), batch[IMAGE].to(self.dtype)), None
