"""What the values in masks mean."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stoker.errors import DataError
from stoker.media.encoded import BadFile
from stoker.tasks.segment.masks import Contents
from stoker.tasks.segment.polygons import BACKGROUND, folded, plain_label
from stoker.tasks.segment.sources import Listing
from stoker.tasks.segment.spec import MAX_CLASSES, SegmentData

IGNORED = 255  # in place of a class
BLACK, WHITE = "0", "255"
DELIBERATE_GREYS = 4  # a lossless mask with no more values than this has no blurred edges
LABELME_VOID = "__ignore__"


class ClassMap:
    """Follows from the spec alone, once its keys are filled in."""

    def __init__(self, data: SegmentData) -> None:
        self._data, ignored = data, data.ignore_index or []
        classes = data.classes or {}
        if isinstance(classes, list):
            ids = [BLACK, WHITE] if data.binary else map(str, range(len(classes)))
            named = {name: [value, name] for name, value in zip(classes, ids, strict=False)}
            # A name that is a number would be taken for an id.
            classes = {name: values[: 2 - name.isdecimal()] for name, values in named.items()}
            ignored = [
                *ignored,
                *(value for own in classes.values() if set(own) & set(ignored) for value in own),
            ]
        self.values = {
            name: own for name, own in classes.items() if name not in ignored and set(own) - set(ignored)
        }
        self.names = list(self.values)
        self._palette: dict[str, str] = {}
        self._ids = {value: number for number, own in enumerate(self.values.values()) for value in own}
        self._ids |= dict.fromkeys(
            [*ignored, *(one for name in ignored for one in classes.get(name, []))], IGNORED
        )
        self._spellings = {folded(value): value for value in self._ids}

    def table(self, mask: Contents) -> np.ndarray:
        """The class of each of the mask's values. Raises BadFile."""
        values = shown_values(mask, self._data)
        if mask.colours and self._data.palette == "index":
            for value, colour in zip(values, mask.colours, strict=True):
                if self._palette.setdefault(value, colour) != colour and colour in self._palette.values():
                    raise BadFile(f"its palette has {colour} at {value}, and other masks have it elsewhere")
        if self._data.binary and (mask.is_lossy or len(values) > DELIBERATE_GREYS):
            values = [(BLACK if int(one) < 128 else WHITE) if one.isdecimal() else one for one in values]
        elif mask.is_lossy:
            raise BadFile("a JPEG blurs its values, so it can only be a black and white mask")
        if mask.is_drawn:
            values = [one if one in self._ids else self._spellings.get(folded(one), one) for one in values]
        if unknown := [value for value in values if value not in self._ids]:
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise UnknownValue(f"it holds {', '.join(unknown[:5])}{more}, which no class has")
        return np.array([self._ids[value] for value in values], np.uint8)


class UnknownValue(BadFile):
    fix = "Mend the mask, or add the value to data.classes or data.ignore_index"


def shown_values(mask: Contents, data: SegmentData) -> list[str]:
    return mask.colours if mask.colours and data.palette == "colour" else mask.values


def settle(data: SegmentData, masks: Sequence[Contents], listing: Listing, place: object) -> list[str]:
    """Fills in the keys that say what the values mean, and returns notes on what was assumed."""
    notes: list[str] = []
    data.palette = data.palette or ("colour" if _goes_by_colour(data, masks, place) else "index")
    is_lossy = any(mask.is_lossy for mask in masks)
    data.fill(binary=_is_black_and_white(pixels := _pixels(masks, data), is_lossy, data))
    if data.binary and len(pixels) > 2:
        notes.append("The masks are taken for black and white: greys from 128 on are white.")
    if not (data.binary or listing.is_drawn):
        pixels = _pixels(masks := _without_blurred(masks), data)
    is_open = data.ignore_index is None and data.classes is None and not data.binary
    if is_open and (LABELME_VOID in pixels or _white_is_void(pixels, masks, place)):
        data.ignore_index = [LABELME_VOID if LABELME_VOID in pixels else WHITE]
        notes.append(
            f"Pixels of value {data.ignore_index[0]} are ignored. data.classes can make them a class."
        )
    if data.classes is None:
        values = [BLACK, WHITE] if data.binary else list(pixels)
        values = [value for value in values if value not in (data.ignore_index or [])]
        if len(values) > MAX_CLASSES:
            cause = f"its masks hold {len(values):,} values, and there are at most {MAX_CLASSES} classes"
            raise DataError(place, cause, "Save them without blurred edges, or merge values in data.classes")
        data.classes = _named(values, listing, data, notes)
    if len(ClassMap(data).names) < 2:
        values = sorted(pixels, key=_in_order)[:5]
        fix = "Check the masks"
        if WHITE in pixels and WHITE in (data.ignore_index or []):
            fix = "If 255 marks the object, leave out data.ignore_index, and it becomes the second class"
        raise DataError(
            place, f"its masks hold only {', '.join(values)}, which leaves fewer than two classes", fix
        )
    return notes


def _pixels(masks: Sequence[Contents], data: SegmentData) -> Counter[str]:
    pixels: Counter[str] = Counter()
    for mask in masks:
        for value, count in zip(shown_values(mask, data), mask.pixels, strict=True):
            pixels[value] += count
    return pixels


def _without_blurred(masks: Sequence[Contents]) -> list[Contents]:
    """A mask that was resized like a photo brings many values of its own, which must not become classes."""
    most = 2 * np.median([len(mask.values) for mask in masks]) + 4
    usual = {
        value for mask in masks if len(mask.values) <= most and not mask.is_lossy for value in mask.values
    }
    return [mask for mask in masks if len(set(mask.values) - usual) < 4 and not mask.is_lossy] or list(masks)


def _goes_by_colour(data: SegmentData, masks: Sequence[Contents], place: object) -> bool:
    """Tools that shrink PNGs give each file a palette of its own, and then its indices mean nothing."""
    given = [one for own in data.classes.values() for one in own] if isinstance(data.classes, dict) else []
    plain = (value for mask in masks if not mask.colours for value in mask.values)
    if any(value.startswith("#") for value in (*given, *plain)):
        return True
    pairs = {pair for mask in masks for pair in zip(mask.values, mask.colours or [], strict=False)}
    if len({value for value, _ in pairs}) == len(pairs):
        return False
    if len({colour for _, colour in pairs}) == len(pairs):
        fix = "Set data.palette=index if the indices are the classes, or data.palette=colour"
        raise DataError(place, "the masks' palettes give one index several colours", fix)
    return True


def _is_black_and_white(pixels: Counter[str], is_lossy: bool, data: SegmentData) -> bool:
    if not all(value.isdecimal() and int(value) < 256 for value in pixels) or len(data.classes or "ab") != 2:
        return False
    levels = np.bincount(list(map(int, pixels)), list(pixels.values()), minlength=256)
    # Blurred edges leave most greys in use, and few pixels in the middle ones.
    is_blurred = is_lossy or np.count_nonzero(levels[192:]) > 32
    middle = levels[32:224]
    has_third_class = np.convolve(middle, np.ones(9)).max() > max(0.4 * middle.sum(), 1e-3 * levels.sum())
    is_plain = levels[224:].any() and middle.sum() < 0.1 * levels.sum() and not has_third_class
    return set(pixels) == {BLACK, WHITE} or bool(is_blurred and is_plain)


def _white_is_void(pixels: Counter[str], masks: Sequence[Contents], place: object) -> bool:
    """As it is beside ids, and not as the last of a few evenly spread greys."""
    if WHITE not in pixels or not all(map(str.isdecimal, pixels)) or len(pixels) < 3:
        return False
    if set(pixels) == {BLACK, "1", WHITE} and not any({"1", WHITE} <= set(mask.values) for mask in masks):
        fix = "If both mark the object, set data.classes={no: 0, yes: [1, 255]}; else data.ignore_index"
        raise DataError(place, "some masks hold 0 and 1, and the others 0 and 255", fix)
    *gaps, last = (later - level for level, later in pairwise(sorted(map(int, pixels))))
    return max(map(int, pixels)) == 255 and last > 4 * max(gaps)


def _in_order(value: str) -> tuple[bool, int, str]:
    return value != BACKGROUND, int(value) if value.isdecimal() else 1 << 32, value


def _named(values: list[str], listing: Listing, data: SegmentData, notes: list[str]) -> dict[str, list[str]]:
    """A class that a file states stays one, though no training pixel may have it."""
    file, names = listing.names or (None, [])
    values = sorted(values, key=_in_order)
    if data.binary:
        return {name: [value] for name, value in zip((BACKGROUND, "foreground"), values, strict=False)}
    classes = {value: [value] for value in values}
    if listing.is_drawn:
        stated = map(plain_label, filter(None, names) if len(names) < MAX_CLASSES else [])
        spellings: dict[str, str] = {}
        for value in (*values[:1] * (BACKGROUND in values), *stated, *values):
            spellings.setdefault(folded(value), value)
        classes = {value: [value] for value in spellings.values()}
    elif len(set(names)) == len(names) <= MAX_CLASSES and all(
        value.isdecimal() and int(value) < len(names) for value in values
    ):
        notes.append(f"Class names are from {file}, whose first line is id 0.")
        classes = {name: [str(number)] for number, name in enumerate(names)}
    return {name: own for name, own in classes.items() if own[0] not in (data.ignore_index or [])}
