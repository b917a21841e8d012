"""Libraries that come with an extra, imported on use."""

import importlib
from typing import Any

from datamodules.errors import OptionError


def require(library: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise OptionError(f"{needed_by} needs the {library} library: pip install {library}") from None
