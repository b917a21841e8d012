"""Small reference models, so that every kind of data can be trained on at once."""

from datamodules.app.models.base import CHECKPOINT_KEY as CHECKPOINT_KEY
from datamodules.app.models.base import fields as fields
from datamodules.app.models.base import has_views as has_views
from datamodules.app.models.classifier import Classifier
from datamodules.app.models.contrastive import Contrastive
from datamodules.app.models.dense import ImageToImage, Segmenter
from datamodules.app.models.detector import Detector
from datamodules.app.models.simclr import SimCLR

__all__ = ["Classifier", "Contrastive", "Detector", "ImageToImage", "Segmenter", "SimCLR"]
