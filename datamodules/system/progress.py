"""Log lines and progress bars, from one rank."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int | None = None, unit: str = "it") -> Iterable[T]:
    """Shows a bar once the work has taken a second."""
    bar: Iterable[T] = tqdm(items, description, total, leave=False, delay=1, unit=unit, disable=not _is_first_rank())
    return bar


def show_log() -> None:
    """Print our log lines, as Lightning does its own, for as long as the program has not set up logging itself."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: not logging.root.handlers and (record.levelno > logging.INFO or _is_first_rank()))
    logger = logging.getLogger("datamodules")
    logger.addHandler(handler)
    logger.setLevel(logger.level or logging.INFO)


def _is_first_rank() -> bool:
    return not getattr(rank_zero_only, "rank", 0)
