"""PyTorch Lightning DataModules for image and image+text data."""

import sys

if sys.platform == "win32":
    raise ImportError("datamodules needs Linux or macOS, for their file locks and shared memory. On Windows, use WSL.")

from datamodules import collate
from datamodules.errors import DataError, DataModulesError, OptionError, ResumeError, WorkerError
from datamodules.modules.base import DataModule
from datamodules.modules.dataset import DatasetDataModule
from datamodules.modules.detection import DetectionDataModule
from datamodules.modules.huggingface import HuggingFaceDataModule
from datamodules.modules.image_folder import ImageFolderDataModule
from datamodules.modules.manifest import ManifestDataModule
from datamodules.modules.mixed import MixedDataModule
from datamodules.modules.paired import PairedImageDataModule
from datamodules.modules.torchvision import TorchvisionDataModule
from datamodules.modules.vision_language import VisionLanguageDataModule
from datamodules.modules.webdataset import WebDatasetDataModule
from datamodules.system.progress import show_log
from datamodules.tags import DropTags, ShuffleTags
from datamodules.training.predictions import PredictionWriter
from datamodules.transforms.default_recipes import DefaultRecipe
from datamodules.transforms.letterbox import Letterbox, Mosaic
from datamodules.transforms.views import Views

__all__ = [
    "DataError",
    "DataModule",
    "DataModulesError",
    "DatasetDataModule",
    "DefaultRecipe",
    "DetectionDataModule",
    "DropTags",
    "HuggingFaceDataModule",
    "ImageFolderDataModule",
    "Letterbox",
    "ManifestDataModule",
    "MixedDataModule",
    "Mosaic",
    "OptionError",
    "PairedImageDataModule",
    "PredictionWriter",
    "ResumeError",
    "ShuffleTags",
    "TorchvisionDataModule",
    "Views",
    "VisionLanguageDataModule",
    "WebDatasetDataModule",
    "WorkerError",
    "collate",
]

show_log()
