"""Images and prompts, through a `transformers` processor."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from datamodules.collate import Collate
from datamodules.errors import OptionError
from datamodules.modules.manifest import ManifestDataModule
from datamodules.sources.manifest.reader import Manifest
from datamodules.system.optional import require
from datamodules.table import Table
from datamodules.table.fields import IMAGE, TEXT


@dataclass(eq=False, repr=False)
class VisionLanguageDataModule(ManifestDataModule):
    """A row for each image and prompt of a manifest. The processor runs in the workers, on a whole batch at once.

    Args:
        train: The manifest for training: a file, list, glob or brace pattern, or a DataFrame, dict or list of dicts.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        root: The folder or archive that paths start from. None is the manifest's own.
        columns: The column of each field whose name does not tell, or None to leave a field unset.
        filters: Conditions that a row must meet, in pyarrow's form, such as [("score", ">", 0.3)].
        box_format: Of the boxes, if there are any: "xyxy", "xywh", "cxcywh" or "yolo".
        split_values: The split that each value of the split column means, if its name does not tell.
        pattern: Where fields are in each image's path, as in "{label}/*".
        encoding: Of a manifest that is text.
        storage_options: For fsspec, where Parquet is behind a URL.
        processor: A `transformers` processor, or its name.
        prompts: Those for every image, or the name of the column that has each image's own.
        processor_options: For each call of the processor.

    Example:
        >>> data = VisionLanguageDataModule(predict="photos.csv", processor=processor, prompts=["What is this?"])
    """

    _: KW_ONLY
    processor: Any = None
    prompts: str | Sequence[str] | None = None
    processor_options: Mapping[str, Any] | None = None

    def read(self) -> dict[str, Table]:
        if self.processor is None:
            raise OptionError("VisionLanguageDataModule needs a processor, or the name of one.")
        tables = super().read()
        if any(TEXT not in table.columns for table in tables.values()):
            raise OptionError("The manifest has no prompts. List them in prompts=, or name their column there.")
        return tables

    def default_recipe(self, table: Table) -> None:
        """The processor has its own."""

    def manifest(self, split: str, given: Any) -> Manifest:
        manifest = super().manifest(split, given)
        if isinstance(self.prompts, str):
            return replace(
                manifest, selection=replace(manifest.selection, columns={**(self.columns or {}), TEXT: self.prompts})
            )
        return replace(manifest, prompts=self.prompts)

    def default_collate(self) -> Collate:
        processor = self.processor
        if isinstance(processor, str):
            processor = require("transformers", "A processor").AutoProcessor.from_pretrained(processor)
        return Process(processor=processor, options=self.processor_options or {})


@dataclass(kw_only=True)
class Process(Collate):
    """Replaces the images with the processor's output; ids, texts and metadata stay."""

    processor: Any
    options: Mapping[str, Any]

    def fields(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        images, texts = list(fields[IMAGE]), list(fields[TEXT])
        is_float = isinstance(images[0], torch.Tensor) and images[0].is_floating_point()
        if is_float and self.options.get("do_rescale", True):
            raise OptionError("The processor scales the pixels itself, so end the transform in a PIL image or bytes.")
        token = getattr(self.processor, "image_token", None)
        if token is not None:
            images, texts = [[image] for image in images], [self._with_image(text, str(token)) for text in texts]
        # Cutting a text short would cut an image's tokens too.
        options = {"padding": True, "truncation": token is None, "return_tensors": "pt", **self.options}
        rest = Collate().fields({name: values for name, values in fields.items() if name != IMAGE})
        return {**rest, **self.processor(images=images, text=texts, **options)}

    def _with_image(self, text: str, token: str) -> str:
        if token in text:
            return text
        if not getattr(self.processor, "chat_template", None):
            return f"{token}{text}"
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        return str(self.processor.apply_chat_template([turn], add_generation_prompt=True))
