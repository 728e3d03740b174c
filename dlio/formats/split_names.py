"""The words that name a split, be it of folders, of files or of the groups within one."""

ALL = "all"
TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
EVALUATED = (VALIDATION, "dev", "eval")  # An evaluation reads the first of these that there is.

_SPELLINGS = {"training": TRAIN, "val": VALIDATION, "valid": VALIDATION, "testing": TEST}
SPLIT_WORDS = (TRAIN, *EVALUATED, TEST, *_SPELLINGS)


def is_split_name(name: str) -> bool:
    return name.lower() in SPLIT_WORDS


def canonical(split: str) -> str:
    """Return the one name for all spellings of a split."""
    word = split.lower()
    return _SPELLINGS.get(word, word) if word in (*SPLIT_WORDS, ALL) else split
