"""Pairs images with their masks by name, never by their order in a folder."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import PurePosixPath

from stoker.errors import DataError
from stoker.media.arrow import SPLIT_NAMES
from stoker.media.images import is_image

# Words that one side adds to every name, as in 007_image and 007_mask, or img_7 and mask_7.
WORD = r"[^\W\d_][^\W_]*"
AFFIXES = (rf"[-_. ]{WORD}$", rf"([-_. ]{WORD}){{2}}$", rf"(?<![^/]){WORD}[-_. ](?=[^/]*$)")


def pair(
    images: Sequence[str], masks: Sequence[str], mask_suffix: str | None, place: object
) -> dict[int, int]:
    """Each image's mask, by their positions. The paths start from their own side's folder."""
    stems = (
        [_stem(path) for path in images],
        [_stem(path).removesuffix(_plain(mask_suffix or "")) for path in masks],
    )
    names = [[stem.rpartition("/")[2] for stem in side] for side in stems]
    # Folders tell files apart only where their names do not.
    own, theirs = names if all(len(set(side)) == len(side) for side in names) else stems
    own, theirs = max(
        product(_spellings(own), _spellings(theirs)), key=lambda sides: len(set(sides[0]) & set(sides[1]))
    )
    found = defaultdict(list)
    for position, key in enumerate(theirs):
        found[key].append(position)
    pairs: dict[int, int] = {}
    for position, key in enumerate(own):
        if len(fitting := found.get(key, [])) > 1:
            cause = f"{masks[fitting[0]]} and {masks[fitting[1]]} could each belong to {images[position]}"
            raise DataError(place, cause, "Keep one")
        if fitting:
            pairs[position] = fitting[0]
    if shared := [mask for mask, count in Counter(pairs.values()).items() if count > 1]:
        one, other, *_ = (images[image] for image, mask in pairs.items() if mask == shared[0])
        raise DataError(place, f"{masks[shared[0]]} could belong to {one} or to {other}", "Rename one")
    return pairs


def has_suffix(path: str, suffix: str) -> bool:
    return _stem(path).endswith(_plain(suffix))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem(path: str) -> str:
    stem = path.removesuffix(PurePosixPath(path).suffix)
    return _plain(stem.rpartition(".")[0] if is_image(stem) else stem)  # the mask of a.jpg may be a.jpg.png


def _spellings(stems: list[str]) -> list[list[str]]:
    """As they are, and without each affix that most of them have."""
    spellings = [stems]
    for pattern in map(re.compile, AFFIXES):
        matches = [pattern.search(stem) for stem in stems]
        for affix, count in Counter(match[0] for match in matches if match).most_common(1):
            # train_7 and val_7 are two images.
            if count > len(stems) / 2 and affix.strip("-_. ") not in SPLIT_NAMES:
                own = (match if match and match[0] == affix else None for match in matches)
                spellings.append(
                    [
                        stem[: match.start()] + stem[match.end() :] if match else stem
                        for stem, match in zip(stems, own, strict=True)
                    ]
                )
    return spellings
