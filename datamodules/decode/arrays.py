"""Files of numbers: NumPy's, safetensors, and images that hold measurements. Nothing is unpickled."""

import io

import numpy as np
import numpy.typing as npt
import torch

from datamodules.decode.images import open_image
from datamodules.errors import DataError, summarize
from datamodules.system.optional import require
from datamodules.table.spans import MAX_INFLATED_BYTES, past_the_limit

_NPY, _NPZ = b"\x93NUMPY", b"PK\x03\x04"


def is_array(data: bytes) -> bool:
    return data.startswith((_NPY, _NPZ)) or (data[8:9] == b"{" and int.from_bytes(data[:8], "little") < len(data))


def decode_array(data: bytes, name: str) -> torch.Tensor:
    """The one array of a file, or among several the one with this name."""
    if not is_array(data):
        raise DataError("not an array as .npy, .npz or safetensors")
    if data.startswith(_NPY):
        return _tensor(np.load(io.BytesIO(data), allow_pickle=False))
    if data.startswith(_NPZ):
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            if any(each.endswith("data.pkl") for each in arrays):
                raise DataError(
                    "a file of torch.save, which would have to be unpickled. Save it as .npy or safetensors"
                )
            if sum(info.file_size for info in arrays.zip.infolist()) > MAX_INFLATED_BYTES:
                raise past_the_limit(MAX_INFLATED_BYTES)
            return _tensor(arrays[_chosen(list(arrays), name)])
    tensors: dict[str, torch.Tensor] = require("safetensors.torch", "A safetensors file").load(data)
    return tensors[_chosen(list(tensors), name)]


def decode_map(data: bytes, name: str) -> npt.NDArray[np.float32]:
    """The values as they are stored. Only an 8-bit image, such as a soft mask, is scaled, to run from 0 to 1."""
    if is_array(data):
        values = decode_array(data, name).float().numpy()
        values = values.squeeze() if values.ndim > 2 else values
    elif (image := open_image(data)).mode[0] in "IF":
        values = np.asarray(image, np.float32)
    else:
        levels = np.asarray(image.convert("RGBA"))
        if (levels[..., :3] != levels[..., :1]).any() or levels[..., 3].min() < 255:
            raise DataError(
                'a map has one value for each pixel, but this has colours or transparency, as a "guide" may'
            )
        values = levels[..., 0] / np.float32(255)
    if values.ndim != 2:
        raise DataError(f"a map has one value for each pixel, but this has the shape {values.shape}")
    return values


def _chosen(names: list[str], wanted: str) -> str:
    if len(names) != 1 and wanted not in names:
        raise DataError(
            f"it holds the arrays {summarize(names)}; name the field after one of them, in place of {wanted!r}"
        )
    return wanted if wanted in names else names[0]


def _tensor(array: npt.NDArray[np.generic]) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
