"""From a split's dataset and the options to the order of its epochs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from datamodules.errors import OptionError
from datamodules.language.lengths import token_counts
from datamodules.language.packing import spacers
from datamodules.language.process import Process
from datamodules.loading.parts import Part
from datamodules.loading.read_ahead import blocks_of
from datamodules.loading.samples import Samples
from datamodules.loading.survey import sizes_in
from datamodules.options import Options
from datamodules.sampling.blocks import Blocks
from datamodules.sampling.grouping import ByBucket, ByLength, Grouping, Packs
from datamodules.sampling.order import Order
from datamodules.sampling.repeats import repeat_counts
from datamodules.sampling.torch_sampler import TorchSampler
from datamodules.sampling.weights import balanced, sample_weights
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, PART, REPEATS


def evaluation_order(dataset: Samples) -> Order:
    grouping = None if dataset.group_of is None else ByBucket(dataset.group_of)
    return Order(len(dataset), grouping=grouping, blocks=blocks_of(dataset.table))


def training_order(
    options: Options, modules: Mapping[str, Options], dataset: Samples, default_weights: Any, collate: object
) -> Order:
    """`modules` are those of the table's parts."""
    table, order = dataset.table, replace(evaluation_order(dataset), shuffle=options.shuffle)
    if options.pack or options.group_by_length:
        order = replace(order, grouping=_by_tokens(options, dataset, collate, order.blocks))
    counts = _repeats(options, modules, dataset)
    if options.sample_weights is not None or isinstance(options.sampler, str):
        weights = balanced(table) if options.sampler else sample_weights(options.sample_weights, table)
        return replace(order, shuffle=True, weights=weights if counts is None else weights * counts)
    if options.sampler is not None:
        if order.blocks:
            raise OptionError(
                "A sampler of your own would read remote data at random. Use sample_weights, or copy it here."
            )
        if counts is not None:
            raise OptionError("repeats and a sampler of your own exclude each other: both decide the draws.")
        return replace(order, shuffle=False, draw=TorchSampler(options.sampler, dataset))
    if default_weights is not None:
        if counts is not None:  # each module keeps its share
            numbers = table.take(PART) if table.parts else np.zeros(len(table), np.int64)
            default_weights = (
                default_weights * counts * np.bincount(numbers)[numbers] / np.bincount(numbers, counts)[numbers]
            )
        return replace(order, weights=default_weights)
    indices = None if counts is None else np.repeat(np.arange(len(table)), counts)
    if not getattr(options, "paired", False):
        return replace(order, only=indices)
    indices = np.arange(len(table)) if indices is None else indices
    numbers = table.take(PART, indices)
    return replace(order, paired=[indices[numbers == number] for number in np.unique(numbers)])


def _repeats(options: Options, modules: Mapping[str, Options], dataset: Samples) -> Rows | None:
    """A mixture's own come on top of those of its modules."""
    counts, table = None, dataset.table
    given = {prefix: _given_repeats(modules[prefix]) for prefix in table.leaves}
    if table.parts and any(each is not None for each in given.values()):
        by_part = [repeat_counts(given[prefix] or 1, leaf) for prefix, leaf in table.parts.items()]
        counts = dataset.of_parts(by_part)
    if (own := _given_repeats(options)) is not None:
        counts = repeat_counts(own, table) * (1 if counts is None else counts)
    return counts


def _given_repeats(options: Options) -> Any:
    is_in_pattern = f"{{{REPEATS}" in str(getattr(options, "pattern", ""))
    return REPEATS if options.repeats is None and is_in_pattern else options.repeats


def _by_tokens(options: Options, dataset: Samples, process: object, blocks: Blocks | None) -> Grouping:
    if not isinstance(process, Process):
        raise OptionError("pack and group_by_length need the processor to make the batches. Leave collate_fn out.")
    if options.pack and (options.captions == "one" or any(part.captions.transforms for part in dataset.parts.values())):
        raise OptionError('pack needs the same text in each epoch. Leave captions="one" and text_transform out.')
    by_part = [
        token_counts(
            part.table, process.encoder, process.text_is_prompt, partial(_sizes_given, part, bool(options.pack))
        )
        for part in dataset.parts.values()
    ]
    lengths = dataset.of_parts(by_part)
    if process.budget is None:
        return ByLength(lengths)
    return Packs(
        np.minimum(lengths + spacers(process.encoder), process.budget),
        process.budget,
        blocks.samples_in_window if blocks else None,
    )


def _sizes_given(part: Part, must_be_exact: bool) -> Rows:
    """Of all the images, as the processor will get them."""
    table, pipeline = part.table, part.programs[0].pipelines[0]
    rows = table.stored_rows(IMAGE, table.rows_at(np.arange(len(table))))
    if pipeline.fixed_size:
        return np.tile(pipeline.fixed_size, (len(rows), 1))
    sizes, head = sizes_in(table.decoded[IMAGE], rows, part.image_format), pipeline.head
    if must_be_exact and (any(stage.moves for stage in pipeline.rest) or any(step.draws_size for step in head.steps)):
        raise OptionError("pack must know each image's size beforehand. End the transform in a resize to one size.")
    return head.draw(sizes, np.zeros(len(sizes), np.uint64)).sizes_after(-1) if head.steps else sizes
