"""Settles the classes, and which of them a written label means."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from stoker.errors import DataError
from stoker.tasks.classify.sources import Listing

UNKNOWN = -1
LONGEST_SYMBOL = 2  # in labels this short, such as a and A, letter case may be the very point


def _folded(label: str) -> str:
    """Equal for labels that people take to be the same. macOS spells accents apart from their letters."""
    words = unicodedata.normalize("NFKC", label).casefold().split()
    return "".join(filter(str.isprintable, " ".join(words))).removesuffix(".")


def find_classes(listings: Sequence[Listing], place: str) -> list[str]:
    """In the order that a source states; else numbers by value, and names sorted as text."""
    stated = list(dict.fromkeys(name for listing in listings for name in listing.class_order))
    counts = Counter(label for listing in listings for label in listing.labels if label)
    spellings = defaultdict(list)
    for label in dict.fromkeys([*stated, *dict(counts.most_common())]):
        spellings[_folded(label)].append(label)
    for folded, variants in spellings.items():
        if len(folded) <= LONGEST_SYMBOL and len(variants) > 1 and variants[-1] not in stated:
            cause = f"the labels {' and '.join(map(repr, variants))} may be one class or several"
            raise DataError(place, cause, "Spell them alike, or list the classes in data.classes")
    found = sorted({variants[0] for variants in spellings.values()} - set(stated))
    numeric = all(re.fullmatch(r"-?\d{1,18}", label) for label in found)
    classes = stated + (sorted(found, key=int) if numeric else found)
    if len(classes) < 2:
        raise DataError(place, f"the classes are only {classes}", "Give images of two classes or more")
    return classes


def class_ids(labels: Iterable[str], classes: Sequence[str]) -> list[int]:
    """A label may differ from its class in letter case or spacing, if only one class fits."""
    exact = {name: index for index, name in enumerate(classes)}
    loose: dict[str, int] = {}
    for index, name in enumerate(classes):
        loose[_folded(name)] = UNKNOWN if _folded(name) in loose else index
    return [exact[label] if label in exact else loose.get(_folded(label), UNKNOWN) for label in labels]
