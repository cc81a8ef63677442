"""Table and column names as comparable words, whatever their naming convention."""

import re
from collections.abc import Collection
from itertools import takewhile

type Words = tuple[str, ...]

WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
ID_WORDS = frozenset({"id", "key", "sk", "pk", "fk", "uuid", "guid"})
KEY_WORDS = ID_WORDS | {"no", "nr", "nbr", "num", "number", "code", "ref", "sku", "upc"}
# Suffixes of names that are written without a separator, such as `customerid` or `orderdate`.
ATTACHED_SUFFIX = re.compile(r"(.{2,}?)(uuid|id|key|code|number|num|timestamp|datetime|date|time|count|status)")
UNSPLIT_WORD = re.compile(
    r".*(paid|valid|update|candidate|mandate|validate|account|discount|lifetime|overtime)"
    r"|acid|android|avoid|covid|fluid|grid|guid|humid|hybrid|liquid|rapid|solid|uuid|void|datetime|hockey|turkey"
)
TABLE_AFFIXES = frozenset(
    {"tbl", "tb", "t", "dim", "fact", "fct", "raw", "stg", "data", "dataset", "table", "master", "info", "all", "train"}
)
IRREGULAR_PLURALS = {"people": "person", "children": "child", "men": "man", "women": "woman"}


def split_words(name: str) -> Words:
    """Split snake_case, camelCase and attached suffixes into singular lowercase words."""
    words: list[str] = []
    for word in WORD.findall(name):
        word = word.lower()
        match = None if UNSPLIT_WORD.fullmatch(word) else ATTACHED_SUFFIX.fullmatch(word)
        words += match.groups() if match else [word]
    return tuple(map(get_singular_stem, words))


def get_singular_stem(word: str) -> str:
    """Return one stem for a noun's singular and plural. It need not be a word: `movie` and `movies` give `movy`."""
    word = IRREGULAR_PLURALS.get(word, word)
    word = re.sub(r"(?<=..)ies?$", "y", word)
    return re.sub(r"(?<=ss|us|ch|sh|.x)es?$|(?<=.[^su])s$", "", word) if word not in KEY_WORDS else word


def make_vocabulary(text: str) -> frozenset[str]:
    return frozenset(map(get_singular_stem, text.split()))


def get_entity_names(tables: Collection[str]) -> dict[str, Words]:
    """Return the words that name one row of each table: `shop_order_items_data` gives (order, item)."""
    words = {table: split_words(table.rpartition(".")[2]) for table in tables}
    prefix = list(takewhile(lambda column: len(set(column)) == 1, zip(*words.values(), strict=False)))
    prefix_length = len(prefix) if all(len(name) > len(prefix) for name in words.values()) else 0
    return {
        table: tuple(word for word in name[prefix_length:] if word not in TABLE_AFFIXES) or name
        for table, name in words.items()
    }


def get_column_words(columns: Collection[str]) -> dict[str, Words]:
    """Return each column's words, without an abbreviation that prefixes every column, as in `o_custkey`."""
    words = {column: split_words(column) for column in columns}
    prefixes = {name[0] if len(name) > 1 else "" for name in words.values()}
    has_prefix = len(words) > 1 and len(prefixes) == 1 and 0 < len(min(prefixes)) <= 3
    return {column: name[1:] if has_prefix else name for column, name in words.items()}


def remove_key_words(words: Words) -> Words:
    return tuple(word for word in words if word not in KEY_WORDS)


def ends_with(words: Words, suffix: Words) -> bool:
    """Return whether the last whole words spell `suffix`, wherever it has word boundaries."""
    return bool(suffix) and any("".join(words[start:]) == "".join(suffix) for start in range(len(words)))


def is_abbreviation(short: str, word: str) -> bool:
    """Return whether `short` is a prefix of `word`, such as `cust`, or a contraction of it, such as `dept`."""
    letters = iter(word)
    return 3 <= len(short) < len(word) and short[0] == word[0] and all(letter in letters for letter in short)
