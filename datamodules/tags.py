"""Edits of captions that are lists of tags, for `text_transform=`."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass

from datamodules.errors import OptionError


@dataclass(kw_only=True)
class TagTransform(ABC):
    keep: int = 0
    separator: str = ","

    def __call__(self, text: str, generator: random.Random | None = None) -> str:
        """A loader gives a `generator` that is seeded for the sample, so the global ones are left alone."""
        tags = [tag.strip() for tag in text.split(self.separator) if tag.strip()]
        edited = self.edit(tags[self.keep :], generator or random.Random(random.getrandbits(64)))
        return (", " if self.separator == "," else self.separator).join([*tags[: self.keep], *edited])

    @abstractmethod
    def edit(self, tags: list[str], generator: random.Random) -> list[str]: ...


@dataclass
class ShuffleTags(TagTransform):
    """Puts a caption's tags in a random order.

    Args:
        keep: How many tags at the start stay there, as a trigger word should.
        separator: What stands between the tags.

    Examples:
        >>> ShuffleTags(keep=1)("sks dog, grass, sitting").startswith("sks dog, ")
        True
    """

    def edit(self, tags: list[str], generator: random.Random) -> list[str]:
        return sorted(tags, key=lambda tag: generator.random())


@dataclass
class DropTags(TagTransform):
    """Leaves each of a caption's tags out at random.

    Args:
        p: The probability that a tag is left out.
        keep: How many tags at the start are never left out.
        separator: What stands between the tags.

    Examples:
        >>> DropTags(1.0, keep=1)("sks dog, grass, sitting")
        'sks dog'
    """

    p: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.p <= 1:
            raise OptionError(f"DropTags needs a p from 0 to 1, not {self.p!r}.")

    def edit(self, tags: list[str], generator: random.Random) -> list[str]:
        return [tag for tag in tags if generator.random() >= self.p]
