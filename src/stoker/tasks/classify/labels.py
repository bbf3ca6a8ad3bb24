"""Settles the classes, and which of them a written label means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from stoker.errors import DataError
from stoker.tasks.classify.sources import Listing

UNKNOWN = -1


def _folded(label: str) -> str:
    """Equal for labels that people take to be the same. macOS spells accents apart from their letters."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())


def find_classes(listings: Sequence[Listing], place: str) -> list[str]:
    """In the order that a source states; else numbers by value, and names sorted as text."""
    stated = [name for listing in listings for name in listing.class_order]
    found = {label for listing in listings for label in listing.labels if label}
    numeric = all(re.fullmatch(r"-?\d{1,18}", label) for label in found)
    classes = list(dict.fromkeys(stated + sorted(sorted(found), key=int if numeric else str)))
    spellings = defaultdict(list)
    for name in classes:
        spellings[_folded(name)].append(name)
    for variants in spellings.values():
        if len(variants) > 1 and not set(variants) <= set(stated):
            cause = f"the labels {' and '.join(map(repr, variants))} may be one class or several"
            raise DataError(place, cause, "Spell them alike, or list the classes in data.classes")
    if len(classes) < 2:
        raise DataError(place, f"the only class is {classes}", "Give images of two classes or more")
    return classes


def class_ids(labels: Iterable[str], classes: Sequence[str]) -> list[int]:
    """A label may differ from its class in letter case or spacing, if only one class fits."""
    exact = {name: index for index, name in enumerate(classes)}
    loose: dict[str, int] = {}
    for index, name in enumerate(classes):
        loose[_folded(name)] = UNKNOWN if _folded(name) in loose else index
    return [exact[label] if label in exact else loose.get(_folded(label), UNKNOWN) for label in labels]
