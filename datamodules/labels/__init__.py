"""Labels as a source wrote them, turned into class indices, multi-hot rows or regression targets."""

from datamodules.labels.classes import check_all_trained, numbers_below, renumber, sorted_names
from datamodules.labels.encoding import encode

__all__ = ["check_all_trained", "encode", "numbers_below", "renumber", "sorted_names"]
