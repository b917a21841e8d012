"""Several augmented views of one image, for self-supervised training."""

from typing import Any

from datamodules.errors import OptionError
from datamodules.transforms.registry import flatten


class Views:
    """A transform that gives a list of views, each with its own random draws, from one read and one decode.

    A batch's `image` is then a list with a tensor for each view. Evaluation that is derived follows the first view.

    Args:
        *transforms: One for each view. The same transform may be given several times.

    Examples:
        >>> view = v2.Compose([v2.RandomResizedCrop(96), v2.ColorJitter(0.4, 0.4), v2.PILToTensor()])
        >>> data = ImageFolderDataModule("photos", train_transform=Views(view, view))
        >>> (first, second), labels = data.first_batch()
    """

    def __init__(self, *transforms: Any) -> None:
        if not transforms:
            raise OptionError("Views needs a transform for each view, as in Views(first, second).")
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            raise OptionError(
                "Views got one list, which could be the views or the steps of one. "
                "Write Views(*views), or Views(Compose(steps))."
            )
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> list[Any]:
        """For a dataset of your own; a module compiles the views instead."""
        views = []
        for transform in self.transforms:
            view = image
            for step in flatten(transform, unwrap=False):
                view = step(view)
            views.append(view)
        return views

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self.transforms))})"
