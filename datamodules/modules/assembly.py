"""From a split and the options to its dataset, its order and its loader's configuration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from datamodules.cache.pixels import CacheConfig
from datamodules.collate import Collate
from datamodules.decode.images import ImageFormat
from datamodules.decode.masks import MaskFormat
from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.kernel.steps import Form
from datamodules.loading.captions import Alternatives, CaptionSteps
from datamodules.loading.config import LoaderConfig
from datamodules.loading.extra_fields import INDEX, check_program
from datamodules.loading.followers import ObjectFormat
from datamodules.loading.items import ItemReader
from datamodules.loading.output import OutputFormat
from datamodules.loading.parts import GivenTransforms, Part, UserSteps
from datamodules.loading.samples import Samples
from datamodules.loading.survey import array_shapes, check_depth, check_masks, common_size, image_sizes
from datamodules.loading.tokens import Tokenizers
from datamodules.options import Options, cache_limit, height_and_width
from datamodules.sampling.buckets import default_buckets, nearest_buckets, without_small_buckets
from datamodules.sources.coordinates import labels_may_be_places
from datamodules.splits.catalogue import Catalogue
from datamodules.system.files import absolute
from datamodules.system.seeding import MustNotDraw
from datamodules.table import Arrays, Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ID, IMAGE, ITEM, LABEL, TEXT, Kind
from datamodules.table.split import Role, Split
from datamodules.transforms.cover import Cover
from datamodules.transforms.default_recipes import DefaultRecipe
from datamodules.transforms.derive import derive_eval_transform, output_size
from datamodules.transforms.evaluation import Framing
from datamodules.transforms.program import Program, form_taken_by, left_behind
from datamodules.transforms.registry import Effect, flatten, leaves, may_move, name_of, op_of
from datamodules.transforms.unaugmented import share_code, without_augmentation

_STREAM_IMAGES = 1 << 20  # to make room for, in the cache
_FOR_TEXT = ("prompt_dropout", "tokenizer", "text_transform", "captions")
_REMEDY = "Do that in train_sample_transform, and what evaluation needs in eval_sample_transform."


def loader_config(options: Options, training: bool, cache: CacheConfig | None) -> LoaderConfig:
    return LoaderConfig(
        training=training,
        batch_size=options.batch_size if training else options.eval_batch_size or options.batch_size,
        shuffle=training and options.shuffle,
        drop_last=training and options.drop_last,
        seed=options.seed,
        num_workers=options.num_workers,
        prefetch_factor=options.prefetch_factor,
        pin_memory=options.pin_memory,
        timeout=options.timeout,
        rank=options.rank,
        world_size=options.world_size,
        channels_last=options.channels_last,
        skip=options.on_error == "skip",
        restart_epoch=options.on_data_change == "restart_epoch",
        allow_trained_samples=options.allow_trained_samples,
        cache=cache,
    )


def cache_config(options: Options, catalogue: Catalogue) -> CacheConfig | None:
    tables = [leaf for table in catalogue.tables.values() for leaf in table.leaves.values()]
    columns = {id(each): each for leaf in tables for each in leaf.decoded.values() if not isinstance(each, Arrays)}
    if (limit := cache_limit(options.cache)) == 0 or not columns:
        return None
    first = next((column.name(0) for column in columns.values() if len(column)), "a stream")
    streams = any(split.stream for split in catalogue.splits.values())
    images = sum(map(len, columns.values())) + (_STREAM_IMAGES if streams else 0)
    # Another fixed size means other pixels to keep; in a file of their own, a cache_dir can drop the old ones.
    given = [output_size(_fixed_start(each)) for each in (options.train_transform, options.eval_transform)]
    sizes = [size for size in (height_and_width(options.image_size), *given) if size]
    folder = None if options.cache_dir is None else absolute(options.cache_dir)
    first_id = next((leaf.columns[ID].take(np.arange(1))[0] for leaf in tables if len(leaf)), first)
    return CacheConfig(
        limit,
        folder,
        f"{type(options).__name__} from {first}, at {sizes or 'the default size'}",
        images,
        name=f"{type(options).__name__} {first_id} {sizes}",
        samples=max(map(len, catalogue.tables.values())),
    )


def _fixed_start(transform: Any) -> list[Any]:
    return list(takewhile(lambda step: (varies := op_of(step).varies) and not varies(step), flatten(transform)))


def output_format(
    options: Options, split: Split, catalogue: Catalogue, custom: tuple[str, ...] | str | None, shows_ids: bool
) -> OutputFormat:
    """`custom` is the module's own `as_tuple`."""
    as_tuple: Any = options.as_tuple
    if as_tuple == "auto":
        needs_keys = options.rename or options.extra_fields or options.processor is not None
        as_tuple = None if needs_keys else custom
    elif isinstance(as_tuple, str):
        as_tuple = (as_tuple,)
    if split.role is Role.PREDICT and isinstance(as_tuple, list | tuple) and LABEL not in split.table.columns:
        as_tuple = tuple(name for name in as_tuple if name != LABEL)
    rename = dict(options.rename or {})
    # Training finds a misspelt key; evaluation may lack a field that only training has, or makes.
    elsewhere = {name for table in catalogue.tables.values() for name in table.columns}
    if not split.training and Role.TRAIN in catalogue.splits:
        elsewhere |= rename.keys()
    with_id = shows_ids or options.processor is not None or (isinstance(as_tuple, list | tuple) and ID in as_tuple)
    return OutputFormat(as_tuple, rename, with_id, elsewhere)


def user_steps(options: Options, training: bool) -> UserSteps:
    def shared(name: str) -> Any:
        function = getattr(options, name)
        return function if training or function is None else MustNotDraw(function, name, _REMEDY)

    own = "train_sample_transform" if training else "eval_sample_transform"
    transforms = {"sample_transform": shared("sample_transform"), own: getattr(options, own)}
    return UserSteps(shared("target_transform"), {name: each for name, each in transforms.items() if each is not None})


def given_collate(options: Options, training: bool) -> Callable[[list[Any]], Any] | None:
    own = options.train_collate_fn if training else options.eval_collate_fn
    return options.collate_fn if own is None else own


def tokenizer_of(modules: Sequence[Options]) -> Tokenizers | None:
    first = modules[0].tokenizer
    if any(each.tokenizer != first for each in modules):
        raise OptionError("The texts of a batch need one tokenizer. Give it to the mixture, not to its modules.")
    return None if first is None else Tokenizers.of(first)


def bucket_sizes(options: Options, split: Split, recipe: DefaultRecipe | None) -> list[Size]:
    """None, without buckets or without images."""
    if not options.buckets:
        return []
    if split.stream:
        raise OptionError("buckets needs data of a known length, because it reads every image's header.")
    if all(Kind.ARRAY in leaf.kinds.values() and IMAGE not in leaf.columns for leaf in split.table.leaves.values()):
        return []
    if options.buckets is True:
        return default_buckets(height_and_width(options.image_size) or (recipe or DefaultRecipe()).size)
    return list(filter(None, map(height_and_width, options.buckets)))


def part(
    options: Options,
    table: Table,
    training: bool,
    *,
    recipe: DefaultRecipe | None,
    trained_on: Table | None,
    buckets: Sequence[Size],
    output: OutputFormat | None,
    collate: object,
) -> Part:
    """`trained_on` is the same module's training table, and `output` says which fields the user sees, if not all."""
    if training and TEXT not in table.columns:
        for name in _FOR_TEXT:
            if not options.is_default(name):
                raise OptionError(
                    f"{name} needs a text field, which this data has not. Give it one, or a default_text."
                )
    items, trained_items = table.items, None if trained_on is None else trained_on.items
    if not training and items is not None and trained_items is not None and share_code(items, trained_items):
        table = table.with_column(ITEM, without_augmentation(items))
    image_format, mask_format = ImageFormat.of(options), MaskFormat.of(options)
    check_depth(table, image_format)
    check_masks(table, mask_format)

    steps = user_steps(options, training)
    delivered = table.columns if output is None or steps.sample_transforms else output.needed(table.columns)
    transform = _transform(options, table, training, recipe, bool(buckets))
    kinds = {
        name: each.kind
        for name, each in table.fields.items()
        if each.frame and (not each.kind.is_coordinates or name in delivered)
    }
    collate_moves = isinstance(collate, Collate) and collate.moves
    if collate_moves and (coordinates := {name: kind for name, kind in kinds.items() if kind.is_coordinates}):
        raise left_behind(coordinates, None)
    _check_nothing_stays_behind(steps, table, options)
    object_format = ObjectFormat.of(options, training)
    if table.objects is not None:
        object_format.check(table.objects)
        if collate_moves:
            raise OptionError("Boxes cannot follow collation that crops or mixes. Leave that out.")
    elif items is None and (step := next((each for each in leaves(transform) if op_of(each).reads_boxes), None)):
        raise OptionError(f"{name_of(step)} needs boxes, which this data has not.")
    # Where the user has chosen the geometry, it is taken to suit the labels.
    default_geometry = options.train_transform is None and (training or options.eval_transform is None)
    if default_geometry and LABEL in delivered and labels_may_be_places(table):
        kinds[LABEL] = Kind.POINTS
    if not table.decoded and items is None:
        transform, kinds = None, {}
    image = table.columns.get(IMAGE)
    takes = form_taken_by(transform) if isinstance(image, Arrays) and image.as_tensors else Form.PIL
    compile = partial(
        Program.compile, transform, kinds, takes=takes, ignore_index=options.ignore_index, fuse=options.fuse
    )
    programs = [compile()]
    if buckets and output_size(transform):
        raise OptionError("With buckets, the bucket decides each image's size: take the resize out of the transform.")
    if buckets:
        whole = not training and recipe is not None and recipe.whole
        programs = [compile(lead=Cover.whole(size) if whole else Cover(size)) for size in buckets]
    default_scale = recipe is not None and options.train_transform is None and options.eval_transform is None
    reader = None if items is None else ItemReader(table, default_geometry, collate_moves, default_scale)
    captions = CaptionSteps.of(options) if training else CaptionSteps()
    if set(options.extra_fields) - {INDEX} and IMAGE not in table.images and items is None:
        raise OptionError('Only the extra field "index" suits samples that have no image, or several.')
    check_program(options.extra_fields, programs[0])
    own = options.train_transform if training else options.eval_transform
    given = (
        GivenTransforms(own) if own is not None else GivenTransforms(options.train_transform, options.eval_transform)
    )
    return Part(
        table,
        tuple(programs),
        image_format,
        mask_format,
        steps,
        captions,
        reader,
        given,
        object_format,
        options.extra_fields,
    )


def _check_nothing_stays_behind(steps: UserSteps, table: Table, options: Options) -> None:
    """Given a whole sample, torchvision moves the image and its own types, and passes over plain tensors."""
    plain = [
        name for name, each in table.fields.items() if each.frame and name != IMAGE and each.kind is not Kind.OBJECTS
    ]
    if "keypoints" in options.targets:
        plain.append("keypoints")
    if plain:
        for option, transform in steps.sample_transforms.items():
            for step in leaves(transform):
                if may_move(step) and op_of(step).effect is not Effect.UNKNOWN:
                    raise OptionError(
                        f"{name_of(step)} in {option} would move the image, but not its {plain[0]}. Put it in "
                        "train_transform or eval_transform, or write a function that moves both."
                    )


def _transform(options: Options, table: Table, training: bool, recipe: DefaultRecipe | None, has_buckets: bool) -> Any:
    """The user's for this side, or else one that follows the other side's, or else the default."""
    train, evaluate = options.train_transform, options.eval_transform
    size = None if has_buckets else height_and_width(options.image_size)
    can_look = len(table) > 0 and IMAGE in table.images and not has_buckets
    look = partial(common_size, table, ImageFormat.of(options)) if can_look else None
    if (own := train if training else evaluate) is not None:
        return own
    if train is not None:
        return recipe.eval_transform(train, size, look) if recipe else derive_eval_transform(train, Framing())
    if evaluate is not None and recipe:
        return recipe.train_transform(evaluate, size, look)
    if evaluate is not None:
        return None if table.items is not None and table.items.whole else evaluate  # a dataset may have its own
    return recipe.transform(training, size, resizes=not has_buckets) if recipe else None


def one_row_per_image(
    split: Split, parts: Mapping[str, Part], modules: Mapping[str, Options]
) -> tuple[dict[str, Part], Rows | None]:
    """Under captions="one": the parts, which then choose in training, and the samples of the split that are left."""
    if all(each.captions == "all" for each in modules.values()) or split.stream:
        return dict(parts), None
    result, kept, start = dict(parts), [], 0
    for prefix, own in parts.items():
        if modules[prefix].captions == "one":
            alternatives = Alternatives.of(own.table)
            result[prefix] = replace(own, alternatives=alternatives if split.training else None)
        kept.append(start + (alternatives.firsts if modules[prefix].captions == "one" else np.arange(len(own.table))))
        start += len(own.table)
    return result, np.concatenate(kept)


def with_buckets(options: Options, dataset: Samples, buckets: Sequence[Size], training: bool) -> Samples:
    parts = dataset.parts.values()
    if options.buckets and not buckets:  # there is nothing to resize, so arrays of one shape go together
        shapes = [str(shape) for part in parts for shape in array_shapes(part.table)]
        return replace(dataset, group_of=dataset.of_parts([np.unique(shapes, return_inverse=True)[1]]))
    if not buckets:
        return dataset
    bucket_of = nearest_buckets(
        dataset.of_parts([image_sizes(part.table, part.image_format) for part in parts]), buckets
    )
    if training and options.drop_last:  # which would drop a small bucket whole, in every epoch
        bucket_of = without_small_buckets(bucket_of, buckets, options.batch_size)
    return replace(dataset, bucket_of=bucket_of, group_of=bucket_of)
