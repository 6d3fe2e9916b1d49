"""What a column's name says of its role, whatever its case, spacing and punctuation."""

import functools
import re

# pandas' index, which says where a row once was.
INDEX_NAME = re.compile(r"|unnamed[_\d]+|index_level_\d+")
ID_NAME = re.compile(
    rf"{INDEX_NAME.pattern}|index|idx|ids?|uu?ids?|(row|sample|item|image|img)_?ids?"
    r"|(file|image|img)?_?paths?|file(_?name)?s?"
)
LABEL_NAME = re.compile(r"(label|target|group|instance|name|split)s?|class(es)?|category")
CLASS_NAME = re.compile(r"(.*_)?(labels?|class(es)?|category|categories)(_.*)?")
ENDS_IN_ID = re.compile(r".*_(ids?|idx|index|uid|no|number)")
# The manual's own words for a group. Any other column must show in the data that it is one.
SUBJECT_NAME = re.compile(r"(patient|subject)s?(_?ids?)?")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}
# Text that stands for no value.
BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")


@functools.lru_cache(1024)
def column_key(name: object) -> str:
    """A column's name in lower case with underscores."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def is_named(kind: re.Pattern, key: str) -> bool:
    """Whether the last part of a key such as `val/patient` is such a name."""
    return bool(kind.fullmatch(column_key(key.rpartition("/")[2])))
