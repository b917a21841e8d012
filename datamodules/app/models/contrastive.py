"""Matching images with their texts, as CLIP does."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.app.models.base import Batch, ReferenceModel, small_cnn
from datamodules.system.hashing import digest
from datamodules.table.fields import IMAGE, TEXT

_VOCABULARY, _WIDTH, _SHARPNESS = 1 << 14, 64, 10.0


class Contrastive(ReferenceModel):
    """A text is the mean of its words, which are hashed, so there is no tokenizer to fetch."""

    needs = TEXT

    def __init__(self, in_channels: int = 3, lr: float = 3e-3, weight_decay: float = 0.01) -> None:
        super().__init__({})
        self.save_hyperparameters()
        self.images = small_cnn(in_channels, _WIDTH)
        self.words = nn.EmbeddingBag(_VOCABULARY, _WIDTH)

    def score(self, batch: Batch) -> tuple[Tensor, None]:
        words = [
            [digest(word) % _VOCABULARY for word in re.findall(r"\w+", text.lower())] or [0] for text in batch[TEXT]
        ]
        starts = torch.tensor([0, *map(len, words[:-1])], device=self.device).cumsum(0)
        texts = self.words(torch.tensor([word for each in words for word in each], device=self.device), starts)
        similarity = (
            _SHARPNESS * functional.normalize(self.images(batch[IMAGE].to(self.dtype))) @ functional.normalize(texts).T
        )
        own = torch.arange(len(similarity), device=self.device)
        return (functional.cross_entropy(similarity, own) + functional.cross_entropy(similarity.T, own)) / 2, None
