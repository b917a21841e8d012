"""`loader=`: the user's function in place of our decoding, for images that are more than 8-bit RGB."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchvision import tv_tensors

from datamodules.decode.masks import MaskFormat
from datamodules.errors import DataError, OptionError
from datamodules.kernel.passes import Pass
from datamodules.kernel.steps import Form, Output
from datamodules.options import Options
from datamodules.table import Arrays, ImageColumn, Items, Stream, Table
from datamodules.table.fields import IMAGE, ITEM, Kind
from datamodules.transforms.stages import to_tensor


def with_loader(data: Table | Stream, options: Options) -> Table | Stream:
    loader, mask_format = options.loader, MaskFormat.of(options)
    kinds = {name: Kind(kind) for name, kind in (options.kinds or {}).items()}
    if loader is None:
        return data
    convert = partial(_loaded, loader=loader, mask_format=mask_format, kinds=kinds)
    return convert(data) if isinstance(data, Table) else data.mapped(convert)


def _loaded(table: Table, loader: Callable[[Any], Any], mask_format: MaskFormat, kinds: Mapping[str, Kind]) -> Table:
    table = replace(table, kinds={**table.kinds, **kinds})
    image = table.images.get(IMAGE)
    if image is None or isinstance(image, Arrays):
        raise OptionError("loader has no effect on this data, whose images are not files or bytes. Leave it out.")
    if followers := [name for name, each in table.fields.items() if each.kind.follows]:
        raise OptionError(f"The {followers[0]} cannot follow what a loader gives. Load both in a dataset of your own.")
    own = {name: table.fields[name].kind for name in table.images}
    items = Items(_Loaded(table.images, own, loader, mask_format), "loader", image.name, function=loader)
    columns = {name: column for name, column in table.columns.items() if name not in own}
    return replace(table, columns={**columns, ITEM: items}, originals=image, kinds={**table.kinds, **own})


@dataclass(frozen=True)
class _Loaded:
    """Masks stay ours to decode, and become torchvision's type, which its v2 transforms move with the image."""

    columns: Mapping[str, ImageColumn]
    kinds: Mapping[str, Kind]
    loader: Callable[[Any], Any]
    mask_format: MaskFormat

    def __len__(self) -> int:
        return len(self.columns[IMAGE])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {
            name: self._mask(column.read(row)) if self.kinds[name] is Kind.MASK else self._image(column, row)
            for name, column in self.columns.items()
        }

    def _image(self, column: ImageColumn, row: int) -> Any:
        path = column.local_path(row)
        try:
            image = self.loader(path or io.BytesIO(column.read(row)))
        except Exception as error:
            error.add_note(f"loader was given {'a path' if path else 'a binary file, as the image has no path'}.")
            raise
        if image is None:  # as OpenCV's imread gives for a broken file
            raise DataError("loader returned None")
        return image

    def _mask(self, data: bytes) -> tv_tensors.Mask:
        return tv_tensors.Mask(to_tensor(self.mask_format.decode(data), Pass((), Output(Form.IDS))))
