"""Images with a conditioning image, a mask or a caption each."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from datamodules.modules.base import DataModule
from datamodules.sources import listing
from datamodules.sources.paired import read_pairs
from datamodules.sources.text import ENCODING
from datamodules.system.files import PathLike
from datamodules.table import Table


@dataclass(eq=False, repr=False)
class PairedImageDataModule(DataModule):
    """Matches `images/`, `conditioning_images/`, `masks/` and `prompts/` by stem, or captions beside their images.

    Args:
        root: The folder or archive that holds those, or holds splits that do.
        folders: The folder of each field whose name does not tell, or None to leave a folder out. Or for each
            field a pattern, such as "fine/{split}/*/{id}_ids.png".
        encoding: Of the caption files.
        ignore: The names of folders beside the splits to leave out.

    Examples:
        >>> data = PairedImageDataModule("scans", folders={"image": "photos", "mask": "labels"})
    """

    root: PathLike
    folders: Mapping[str, str | None] | None = None
    _: KW_ONLY
    encoding: str = ENCODING
    ignore: Sequence[str] = ()

    def read(self) -> dict[str, Table]:
        root = listing.unwrapped(listing.existing_folder(self.root), (self.folders or {}).values())
        ignore = listing.folders_to_ignore([root], self.ignore)
        return read_pairs(root, self.encoding, self.skipped, ignore, self.selection_of(self.folders or {}))
