"""Every guess by name: which columns, files and folders stand for which fields and splits."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from datamodules.errors import DataError, OptionError, suggest, summarize
from datamodules.table.fields import (
    ANSWER,
    CONDITIONING,
    ID,
    IMAGE,
    IMAGE_FIELDS,
    IMAGES,
    LABEL,
    MASK,
    MESSAGES,
    QUESTION,
    TEXT,
    Kind,
)

ColumnMap = Mapping[str, str | None]  # the user's `columns`: the source's name for a field, or None to do without

# In order of preference, as `normalize_name` spells them.
_NAMES = {
    IMAGE: "image img file_name filename file image_path img_path file_path filepath path image_file image_name "
    "image_file_name pixel_values jpg jpeg png webp",
    CONDITIONING: "conditioning_image conditioning_pixel_values conditioning control_image "
    "conditioning_image_file_name",
    MASK: "mask mask_path mask_file_name segmentation_mask",
    LABEL: "label labels cls class class_name fine_label target",
    TEXT: "text txt caption captions prompt prompts",
    ID: "id",
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names.split()}
# These count only where their values, or a processor, bear them out.
_LANGUAGE_NAMES = {
    MESSAGES: "messages conversations conversation prompt texts text",
    IMAGES: "images image image_paths file_names",
    QUESTION: "question questions query instruction",
    ANSWER: "answer multiple_choice_answer answers response completion",
}
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # of a conversation's turns
_SPLITS = {
    "train": "train training restval",
    "val": "val valid validation validate dev eval",
    "test": "test testing",
    "predict": "predict pred prediction unlabeled unlabelled",
}
_SPLIT_OF = {name: split for split, names in _SPLITS.items() for name in names.split()}
_SPLIT_COLUMN = re.compile(rf"is_({'|'.join(_SPLIT_OF)})(_\w+)?|partition")  # whatever its values are

FIELD_FOLDERS = {
    IMAGE: "images image imgs img jpegimages target targets".split(),
    CONDITIONING: "conditioning_images conditioning_image conditioning source sources".split(),
    MASK: "masks mask segmentationclass segmentations".split(),
    TEXT: "prompts prompt captions caption texts text".split(),
}
FOLDER_COLUMNS = "filepath file_path path folder dir directory".split()  # that may hold the folder of a file's name
MASK_ENDING = r"[._-](?:mask|seg|gt|segmentation)"  # of a stem

# A column with one of these words in its name holds places on the image, if it holds several numbers.
_COORDINATES = {
    Kind.BOXES: "box boxes bbox bboxes bndbox rect rects roi rois xyxy xywh",
    Kind.POINTS: "point points keypoint keypoints kp kps kpt kpts landmark landmarks joints corners coords coordinates "
    "polygon polygons contour contours segmentation",
}
_COORDINATE_KIND = {word: kind for kind, words in _COORDINATES.items() for word in words.split()}
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# The keys of an object in a record, in order of preference.
OBJECT_KEYS = {
    "box": "boxes bbox bboxes box".split(),
    "label": "label labels category category_id categories class name".split(),
    "segmentation": "segmentation polygons".split(),
    "keypoints": ["keypoints"],
    "iscrowd": ["iscrowd"],
    "difficult": ["difficult"],
    "area": ["area"],
}
CLASS_LISTS = "classes.txt classes.names obj.names _darknet.labels labels.txt".split()  # beside YOLO's labels
ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", ".pfm")
_MEASURES = frozenset("resolution res spacing size scale dpi dim".split())  # along x and y, but no places
_X_AXIS = re.compile(r"(?<![a-z])x(?=(?:min|max|center|centre|c)?(?![a-z]))|(?<=^c)x$")

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .avif .gif .bmp .tif .tiff .ppm .pgm .pbm .pnm .jp2".split()
)
# Pictures that Pillow reads only with a plugin. They count as samples, so that none is dropped in silence.
PLUGIN_SUFFIXES = (".heic", ".heif", ".jxl")
SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES + PLUGIN_SUFFIXES))


_JUNK_FILES = frozenset(
    "__macosx|__pycache__|@eadir|$recycle.bin|system volume information|lost+found|thumbs.db|desktop.ini|"
    "folder.ico|favicon.ico|icon.ico".split("|")
)


def is_junk_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _JUNK_FILES


def normalize_name(name: str) -> str:
    """A name without its letter case and spacing: "File Name" is "file_name"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def names_of(field: str) -> list[str]:
    return (_NAMES.get(field) or _LANGUAGE_NAMES[field]).split()


def named_like(field: str, names: Iterable[Any]) -> list[str]:
    """Those of the names that may stand for a field, the likeliest first."""
    spelt = {normalize_name(name): name for name in names if isinstance(name, str)}
    return [spelt[name] for name in names_of(field) if name in spelt]


def conventional(name: str) -> str | None:
    return _FIELD_OF.get(normalize_name(name))


@lru_cache(1024)
def coordinates_named(name: str) -> Kind | None:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return next(filter(None, (_COORDINATE_KIND.get(word.lower()) for word in words)), None)


@lru_cache(1024)
def other_axis(name: str) -> str | None:
    """What a column of places along x has beside it: "ymin" for "xmin", "nose_y" for "nose_x", "top" for "left"."""
    partner = "top" if name == "left" else _X_AXIS.sub("y", name)
    return None if partner == name or not _MEASURES.isdisjoint(name.split("_")) else partner


@lru_cache(1024)
def snake_case(name: str) -> str:
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


@lru_cache(64)
def mirrored_keypoints(names: tuple[str, ...]) -> list[int]:
    """The keypoint that each becomes in a mirror: "right_eye" for "left_eye", "RKnee" for "LKnee", or else itself."""
    words = [re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name) for name in names]
    spelt = [tuple(word.lower() for word in each) for each in words]
    twins = [tuple(_OTHER_SIDE.get(word, word) for word in each) for each in spelt]
    return [spelt.index(twin) if twin in spelt and twin != spelt[at] else at for at, twin in enumerate(twins)]


def is_background(name: str) -> bool:
    return normalize_name(name).strip("_") == "background"


def split_within(name: str) -> str | None:
    """The split that one of a name's words is, as in "instances_val2017"."""
    splits = {_SPLIT_OF.get(word) for word in re.findall(r"[a-z]+", name.lower())} - {None}
    return "test" if "test" in splits else splits.pop() if len(splits) == 1 else None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + PLUGIN_SUFFIXES)


def assign(
    names: Iterable[str], columns: ColumnMap | None, holds_images: Callable[[str], bool], where: str
) -> dict[str, str]:
    """The source column of each field. Other columns keep their names; a field mapped to None stays unset."""
    unused = list(names)
    known = list(unused)
    fields: dict[str, str] = {}

    def take(field: str, wanted: str) -> bool:
        found = (
            wanted
            if wanted in unused
            else next((name for name in unused if normalize_name(name) == normalize_name(wanted)), None)
        )
        if found is not None:
            fields[field] = found
            unused.remove(found)
        return found is not None

    def is_open(field: str) -> bool:
        return field not in fields and field not in (columns or {})

    for field, name in (columns or {}).items():
        if name is not None and not take(field, str(name)):
            raise DataError(f"{where} has no column {name!r} for the field {field!r}. {suggest(str(name), known)}")
    pair = [
        name
        for wanted in ("source", "target")
        for name in unused
        if normalize_name(name) == wanted and holds_images(name)
    ]
    if len(pair) == 2 and is_open(IMAGE) and is_open(CONDITIONING):
        take(CONDITIONING, pair[0])
        take(IMAGE, pair[1])
    for field in _NAMES:
        candidates = [name for wanted in names_of(field) for name in unused if normalize_name(name) == wanted]
        if candidates and is_open(field):
            take(field, max(candidates, key=holds_images) if field in IMAGE_FIELDS else candidates[0])
    if LABEL in fields and is_open(MASK) and holds_images(fields[LABEL]):
        fields[MASK] = fields.pop(LABEL)
    pictures = [name for name in unused if holds_images(name)]
    if is_open(IMAGE) and len(pictures) == 1:
        take(IMAGE, pictures[0])
    elif is_open(MASK) and [normalize_name(name) for name in pictures] in (["annotation"], ["segmentation"]):
        take(MASK, pictures[0])
    for wanted in ("image_id", "name"):  # names that lack their extension
        if is_open(IMAGE):
            take(IMAGE, wanted)
    if is_open(IMAGE) and ID in fields:
        fields[IMAGE] = fields.pop(ID)
    # A column that is named like a field, but is not that field, must not take its place.
    return fields | {f"source_{name}" if name in fields or name in _NAMES else name: name for name in unused}


def describe(sources: Mapping[str, str]) -> str:
    """Which source gave which field, for the log."""
    fields = ", ".join(f"{field} from {name!r}" for field, name in sources.items() if field in _NAMES or field != name)
    others = [name for field, name in sources.items() if field not in _NAMES and field == name]
    return f"{fields}; {summarize(others)} as they are" if others else fields


def for_split(columns: ColumnMap | None, names: Iterable[str], split: str) -> dict[str, str | None]:
    """The mapping for one split. Data to test or predict on often lacks the labels or masks that the rest has."""
    known = {normalize_name(name) for name in names}
    optional = split in ("test", "predict")
    pairs = (columns or {}).items()
    return {
        field: name
        for field, name in pairs
        if not optional or field == IMAGE or name is None or normalize_name(str(name)) in known
    }


def split_named(name: str) -> str | None:
    """The split that a folder or the like is named after, in any usual spelling. "train_valid" is neither."""
    *before, last = re.sub(r"_?(set|data|images|20\d\d)$", "", normalize_name(name)).split("_")
    split = _SPLIT_OF.get(last)
    return None if split != "train" and any(_SPLIT_OF.get(word) == "train" for word in before) else split


def split_hinted(name: str) -> str | None:
    """The split whose name this is but for a number, as "test1" is."""
    return _SPLIT_OF.get(re.sub(r"_?(set|data|images)?_?\d*$", "", normalize_name(name)))


def look_like_splits(names: Iterable[str]) -> bool:
    """Whether training and another split are among these names."""
    splits = set(map(split_hinted, names))
    return "train" in splits and len(splits - {None}) > 1


def is_split_column(name: str) -> bool:
    return _SPLIT_COLUMN.fullmatch(normalize_name(name)) is not None


def _as_key(value: Any) -> str:
    """pandas writes 1.0 for 1 in a column that has a blank."""
    return normalize_name(str(value)).removesuffix(".0")


def splits_meant(
    values: Iterable[Any], split_values: Mapping[Any, str] | None, where: str, remedy: str
) -> dict[Any, str]:
    """The split of each value, by the user's `split_values` or else by its name. `remedy` is how to do without."""
    given = {_as_key(value): split_named(str(split)) for value, split in (split_values or {}).items()}
    if None in given.values():
        raise OptionError(f"split_values must give {summarize(_SPLITS)}, but is {dict(split_values or {})}.")
    splits = {each: given.get(_as_key(each)) or split_named(str(each)) or "" for each in values}
    if unknown := [value for value, split in splits.items() if not split]:
        # No order of values is safe to suggest: 0 is training in one set, and 1 in another.
        example = dict.fromkeys(unknown[:6], "…")
        raise DataError(
            f"{where} has {summarize(splits)}, which are not all names of splits. "
            f'Give "train", "val" or "test" for each in split_values={example}, or {remedy}.'
        )
    return splits


def set_named(name: str) -> str | None:
    """The split "val/shifted" for a folder "val-shifted", as the `split` command writes a named set."""
    role, dash, own = name.partition("-")
    return f"{role}/{own}" if role in ("val", "test") and dash and own else None
