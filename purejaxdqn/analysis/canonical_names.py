"""Canonical spellings of the names and seeds in external scores."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from purejaxdqn.analysis.atari_games import find_game
from purejaxdqn.errors import InputError

DASHES = re.compile("[\u2010-\u2015\u2212]")
# Joiners between two non-ASCII characters are kept: they affect emoji and some scripts.
INVISIBLE_CHARACTERS = re.compile(
    r"[\x00\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
    r"|(?<![^\x00-\x7f])[\u200c\u200d]|[\u200c\u200d](?![^\x00-\x7f])"
)
NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d{1,2})?", re.IGNORECASE)
GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(([, '’_]\d{3})+|(\.\d{3}){2,})")


def normalize_name(name: str) -> str:
    """Return `name` in NFC, with single ASCII spaces and hyphens and no invisible characters."""
    visible = INVISIBLE_CHARACTERS.sub("", name)
    return " ".join(DASHES.sub("-", unicodedata.normalize("NFC", visible)).split())


def normalize_seed(seed: str) -> str:
    """Return a numeric `seed` in canonical form, such as 1 for 1.0. Other text is unchanged."""
    if GROUPED_INTEGER.fullmatch(seed):
        seed = re.sub(r"\D", "", seed)
    if not NUMBER.fullmatch(seed):
        return seed
    number = Decimal(seed.replace(",", "."))
    return str(int(number)) if number == int(number) else str(number.normalize())


def require_consistent_spelling(names: Iterable[str], column: str) -> None:
    """Raise InputError if two `names` of `column` differ only in case or character width.

    Such names would otherwise count as two methods, environments or seeds. The spellings of an
    Atari game are exempt, because they are merged.
    """
    spellings: dict[str, str] = {}
    for name in names:
        if column == "env" and find_game(name):
            continue
        key = unicodedata.normalize("NFKC", name).casefold()
        if (other := spellings.setdefault(key, name)) != name:
            raise InputError(
                f"the {column}s {other!r} and {name!r} differ only in letter case or character "
                "width; use one spelling"
            )
