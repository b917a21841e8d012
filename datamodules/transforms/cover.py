"""The step that brings an image to its bucket."""

from typing import Any

from torchvision.transforms import InterpolationMode, v2

from datamodules.kernel.picture import Size


class Cover(v2.Transform):
    """Resize until `size` is covered, and crop the centre."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, self.interpolation, self.antialias = size, InterpolationMode.BILINEAR, True

    @staticmethod
    def whole(size: Size) -> v2.Transform:
        """For evaluation that scores every pixel."""
        return v2.Resize(size)

    def make_params(self, inputs: list[Any]) -> dict[str, Any]:
        own = v2.query_size(inputs)
        scale = max(wanted / side for wanted, side in zip(self.size, own, strict=True))
        return {"size": [max(wanted, round(side * scale)) for wanted, side in zip(self.size, own, strict=True)]}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        return v2.functional.center_crop(v2.functional.resize(value, params["size"], self.interpolation), self.size)
