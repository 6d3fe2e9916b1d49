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
SIDES = ("train", "val", "test")
SPLIT_WORDS = SPLIT_NAMES | dict.fromkeys(
    ("eval", "evaluation", "holdout", "heldout", "held_out"), 2
)
# What may be run together with such a word, as in `trainset` and `testlabels`.
_TAIL = r"(?:set|data|ing|im(?:age|g)|feat(?:ure)?|label|emb(?:edding)?|x|y)s?"
_WORD = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))
_SIDE = re.compile(rf"(?:^|_|(?<=\d))({_WORD})(?=$|_|\d|{_TAIL}(?:$|_))")
# Text that stands for no value.
BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")


@functools.lru_cache(1024)
def column_key(name: object) -> str:
    """A column's name in lower case with underscores."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def is_named(kind: re.Pattern, key: str) -> bool:
    """Whether the last part of a key such as `val/patient` is such a name."""
    return bool(kind.fullmatch(column_key(key.rpartition("/")[2])))


def side_in(name: str) -> tuple[int, str] | None:
    """The split that a name such as `seg_train` or `TestSet` tells, and the rest of the name."""
    key = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    if len({SPLIT_WORDS[word] for word in _SIDE.findall(key)}) != 1:
        return None
    return SPLIT_WORDS[_SIDE.findall(key)[0]], _SIDE.sub("", key).strip("_")
