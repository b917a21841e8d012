"""The names of the fields that every module knows."""

ID, IMAGE, CONDITIONING, MASK, LABEL, TEXT = "id", "image", "conditioning_image", "mask", "label", "text"
IMAGE_FIELDS = (IMAGE, CONDITIONING, MASK)
# Columns of what the user's code makes: whole samples, or dicts of fields that join the table's own.
ITEM, FIELDS = "the item", "the fields"
