"""A padded batch as one row, in which no sample can see or predict another."""

import torch
from torch.nn.functional import pad

from datamodules.errors import OptionError
from datamodules.language.encoders import IGNORED, Chat, Encoder, Inputs
from datamodules.table.skipped import BadSampleError

_BY_TOKEN = {"input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids"}
_ON_A_GRID = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")  # whose positions have three axes


def check_packable(encoder: Encoder) -> None:
    name, inputs = type(encoder.processor).__name__, encoder.processor.model_input_names
    has_own_positions = "image_grid_thw" in inputs and name not in _ON_A_GRID
    if not isinstance(encoder, Chat) or has_own_positions or "cross_attention_mask" in inputs:
        raise OptionError(f"The models of {name} would let packed samples see each other. Use group_by_length=True.")


def spacers(encoder: Encoder) -> int:
    """How many tokens follow each sample in a pack.

    Gemma's local layers look up an image's tokens by their position, which must therefore be their place in the row.
    So positions run on, which rotary embeddings do not notice, and a pad token at position 0 marks each bound.
    """
    return int(type(encoder.processor).__name__.startswith("Gemma"))


def packed(encoder: Encoder, inputs: Inputs, budget: int) -> Inputs:
    names, is_token = encoder.by_token(inputs), inputs["attention_mask"].bool()
    if spacers(encoder):
        fills = {"input_ids": encoder.tokenizer.pad_token_id, "labels": IGNORED}
        inputs = inputs | {name: pad(inputs[name], (0, 1), value=fills.get(name, 0)) for name in names}
        is_token = pad(is_token, (0, 1), value=True)
    lengths = is_token.sum(dim=1)
    for slot in (lengths > budget).nonzero().flatten().tolist():
        raise BadSampleError(slot, f"it has {int(lengths[slot])} tokens, past the {budget} of a pack; set max_length")
    if lengths.sum() > budget:
        raise OptionError("The samples of a pack came out longer than they were measured. Use group_by_length=True.")
    if unknown := [name for name in names if name not in _BY_TOKEN]:
        raise OptionError(f"It is unknown how to pack the processor's {unknown[0]}. Use group_by_length=True.")
    row = {name: inputs[name][is_token][None] for name in names if name != "attention_mask"}
    bounds = pad(lengths.cumsum(0), (1, 0))
    row["labels"][0, bounds[:-1]] = IGNORED
    positions = (torch.arange(int(bounds[-1])) - bounds[:-1].repeat_interleave(lengths))[None]
    if spacers(encoder):
        positions = torch.arange(int(bounds[-1])).index_fill(0, bounds[1:] - 1, 0)[None]
    elif type(encoder.processor).__name__ in _ON_A_GRID:
        positions = _on_grids(encoder, row["input_ids"][0], positions[0], bounds, inputs.get("image_grid_thw", ()))
    return {
        **{name: value for name, value in inputs.items() if name not in names},
        **row,
        "position_ids": positions,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds.int()),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
        "use_cache": False,  # with a cache, `transformers` does not look for the bounds in the positions
    }


def _on_grids(
    encoder: Encoder, ids: torch.Tensor, positions: torch.Tensor, bounds: torch.Tensor, grids: torch.Tensor
) -> torch.Tensor:
    """Qwen's four rows: the plain positions, then time, height and width. An image advances by its longer side."""
    result, merge = positions.repeat(4, 1), encoder.processor.image_processor.merge_size
    places = (ids == encoder.processor.image_token_id).nonzero().flatten()
    for _, height, width in (each.tolist() for each in grids):
        rows, columns = height // merge, width // merge
        first, count = int(places[0]), rows * columns
        end_of_sample, within = int(bounds[torch.searchsorted(bounds, first, right=True)]), torch.arange(count)
        offsets = torch.stack([within * 0, within // columns, within % columns])
        result[1:, first : first + count] = int(result[1, first]) + offsets
        result[1:, first + count : end_of_sample] -= count - max(rows, columns)
        places = places[count:]
    return result[:, None]
