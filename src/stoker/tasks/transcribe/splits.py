"""Scans a spec's sources into splits, and says what is wrong with them."""

from collections import Counter
from itertools import pairwise

import numpy as np
import xxhash

from stoker import wording
from stoker.errors import DataError, Fault, InputError
from stoker.media.audio import RATE, RECORDINGS, Decode
from stoker.media.cache import Cache
from stoker.media.store import DecodedStore
from stoker.seeding import Stream, generator
from stoker.tasks.protocol import Data
from stoker.tasks.transcribe.samples import INDEX, Clips
from stoker.tasks.transcribe.sources import Clip, Listing, list_source
from stoker.tasks.transcribe.spec import TranscribeSpec
from stoker.tasks.transcribe.vocabulary import Vocabulary

OPEN_LANGUAGE = -2  # of a clip whose row names none
LEAST_SAMPLES = RATE // 50
END_TOLERANCE = RATE // 2  # listed times are often rounded up
MOST_SPEAKER_SHARE = 0.5  # of the clips may be held out to keep a speaker whole


class SplitReader:
    """Collects what it finds in `data`."""

    def __init__(self, spec: TranscribeSpec, vocabulary: Vocabulary, earlier_digests: dict[str, str]) -> None:
        self.data, self._spec, self._vocabulary = Data(), spec, vocabulary
        self._cache, self._earlier_digests = Cache(spec.run.cache_gb), earlier_digests

    def read(self, role: str) -> Clips:
        data = self._spec.data
        listings = [
            list_source(source, role, data.audio_column, data.text_column) for source in getattr(data, role)
        ]
        self._limit(listings)
        stores, entries, kept = [], [], []
        for part, listing in enumerate(listings):
            self.data.faults += listing.faults
            languages = self._languages(listing)  # before the slow part
            rows = np.unique([clip.recording for clip in listing.clips]).astype(np.int64)
            store = DecodedStore(listing.recordings, rows, Decode(), self._cache, RECORDINGS)
            lengths, leads, tails = self._remember(f"{role}.{part}", store).T
            texts = [" ".join(clip.text.split()) for clip in listing.clips]
            # Half of a surrogate pair is no text, and is told below.
            encoded = self._vocabulary.encode([text.encode(errors="replace").decode() for text in texts])
            spaced = map(
                len, self._vocabulary.encode([f" {text}".encode(errors="replace").decode() for text in texts])
            )
            for clip, text, tokens, count in zip(listing.clips, texts, encoded, spaced, strict=True):
                position = int(np.searchsorted(rows, clip.recording))
                if cause := store.causes.get(position):
                    fix = f"Replace it, or mend {clip.place}"
                    self.data.faults.append(Fault(listing.recordings.name(clip.recording), cause, fix))
                elif fault := self._fault(clip, text, tokens, int(lengths[position])):
                    self.data.faults.append(fault)
                else:
                    start, end = (
                        round(min(time * RATE, lengths[position])) for time in (clip.start, clip.end)
                    )
                    content = f"{store.digests[position]} {start} {end} {text} {languages[clip.language]}"
                    silences = (
                        (leads[position], tails[position]) if end - start == lengths[position] else (0, 0)
                    )
                    speaker = _digest(clip.speaker) if clip.speaker else 0
                    entries.append(
                        (
                            part,
                            position,
                            start,
                            end - start,
                            languages[clip.language],
                            max(count, len(tokens)),
                            _digest(content),
                            speaker,
                            *silences,
                        )
                    )
                    kept.append((text, clip.place))
            stores.append(store)
            if len(listing.clips) > 2 * len(rows) and store.mapped_bytes < 2 * lengths.sum():
                self.data.warnings.append(
                    "Some long recordings do not fit the cache, and are decoded whole for each clip. "
                    "That is very slow: raise run.cache_gb."
                )
        return Clips(
            stores, np.array(entries, INDEX), [text for text, _ in kept], [place for _, place in kept]
        )

    def hold_out(self, clips: Clips) -> tuple[Clips, Clips]:
        """Whole speakers if they are known and that is possible, else whole transcripts."""
        spec, index = self._spec, clips.index
        rng, wanted = (
            generator(spec.train.seed, Stream.HOLDOUT),
            max(1, round(spec.data.holdout * len(index))),
        )
        transcripts = np.array([_digest(text.casefold()) for text in clips.texts], np.uint64)
        ways = {"by speaker": index["speaker"]} if index["speaker"].all() else {}
        ways |= {"by transcript": transcripts} if len(set(clips.texts)) > len(index) / 2 else {}
        for way, groups in (ways | {"at random": index["digest"]}).items():
            names, sizes = np.unique(groups, return_counts=True)
            chosen: list[int] = []
            count = 0
            for at in sorted(rng.permutation(len(names)), key=lambda at: max(sizes[at], 2 * wanted)):
                is_nearer = not count or abs(count + sizes[at] - wanted) < abs(count - wanted)
                if (
                    is_nearer
                    and count + sizes[at] <= max(wanted, MOST_SPEAKER_SHARE * len(index))
                    and len(chosen) + 1 < len(names)
                ):
                    chosen.append(names[at])
                    count += sizes[at]
            if count > wanted / 3:
                held = np.isin(groups, np.array(chosen))
                self.data.notes.append(
                    f"No data.val was given: holding out {count:,} of the {len(index):,} clips "
                    f"for validation, {way}, chosen by seed {spec.train.seed}."
                )
                if way != "by speaker":
                    self.data.warnings.append(
                        "Held-out clips may share their voices with training, which flatters."
                    )
                return clips.subset(~held), clips.subset(held)
        raise DataError(spec.data.train[0], "too few clips to hold any out", "Add more, or set data.val=none")

    def review(self, train: Clips, scored: dict[str, Clips]) -> None:
        seconds = train.index["length"] / RATE
        self.data.findings = {
            "seconds": {
                "all": float(seconds.sum()),
                "p50": float(np.median(seconds)),
                "max": float(seconds.max()),
            }
        }
        self.data.notes.append(
            f"Audio  {wording.duration(seconds.sum())} to train on. "
            f"A clip lasts {np.median(seconds):.1f} s at the median and {seconds.max():.1f} s at most."
        )
        for role, clips in scored.items():
            word = "validation" if role == "val" else role
            if len(leaked := np.flatnonzero(np.isin(clips.index["digest"], train.index["digest"]))):
                self.data.warnings.append(
                    f"{len(leaked):,} of {len(clips.index):,} {word} clips also occur in training, "
                    f"so scores will be too good. One is {clips.places[leaked[0]]}."
                )

    def _remember(self, name: str, store: DecodedStore) -> np.ndarray:
        """Returns the recordings' extents. One that has gone bad since the run began keeps its place."""
        store.keep_places(name, self._earlier_digests, self.data.digests)
        extents = bytes.fromhex(self._earlier_digests.get(f"{name}.extents", ""))
        own, earlier = store.extents, np.frombuffer(extents, "<i4").reshape(-1, 3)
        own = np.where(own[:, :1] == 0, earlier, own) if len(earlier) == len(own) else own
        self.data.digests[f"{name}.extents"] = own.astype("<i4").tobytes().hex()
        return own

    def _limit(self, listings: list[Listing]) -> None:
        if limit := self._spec.data.limit:
            starts = np.cumsum([0, *(len(listing.clips) for listing in listings)])
            rows = np.sort(generator(self._spec.train.seed, Stream.LIMIT).permutation(starts[-1])[:limit])
            for listing, (start, end) in zip(listings, pairwise(starts), strict=True):
                listing.clips = [listing.clips[row - start] for row in rows[(start <= rows) & (rows < end)]]

    def _languages(self, listing: Listing) -> dict[str, int]:
        """The token for each language that the rows name. `data.language` stands above them."""
        vocabulary, given, ids = self._vocabulary, self._spec.data.language, {}
        for name, place in {clip.language: clip.place for clip in reversed(listing.clips)}.items():
            try:
                code = (given or name) and vocabulary.language_code(given or name)
            except InputError as error:
                raise InputError(str(error) if given else f"{place}: {error}") from None
            ids[name] = (
                vocabulary.language_id(code) if code or not vocabulary.is_multilingual else OPEN_LANGUAGE
            )
        return ids

    def _fault(self, clip: Clip, text: str, tokens: list[int], length: int) -> Fault | None:
        vocabulary = self._vocabulary
        start, end = clip.start * RATE, length if clip.end == np.inf else clip.end * RATE
        labels = len(vocabulary.prefix(0, timed=False)) + len(tokens)
        if not text:
            cause, fix = "its transcript is empty", "Fill it in, or remove the row"
        elif max(tokens) >= vocabulary.end or any(0xD800 <= ord(letter) < 0xE000 for letter in text):
            cause, fix = "its transcript holds a special token, or a broken character", "Write only the words"
        elif labels > vocabulary.most_labels:
            cause, fix = (
                f"its transcript needs {labels} of the model's {vocabulary.most_labels} positions",
                "Split the clip",
            )
        elif not 0 <= start <= min(end, length) - LEAST_SAMPLES or end > length + END_TOLERANCE:
            cause = f"it runs from {start / RATE:.2f} to {end / RATE:.2f} s of its {length / RATE:.2f} s"
            fix = "Mend its times"
        elif round(min(end, length)) - round(start) > vocabulary.window:
            seconds = (min(end, length) - start) / RATE
            cause = f"it lasts {seconds:.1f} s, and the model hears {vocabulary.window / RATE:g} s"
            fix = "Split it, or give subtitles for it"
        else:
            return None
        file, _, line = clip.place.rpartition(", line ")
        return (
            Fault(file, cause, fix, int(line)) if file and line.isdigit() else Fault(clip.place, cause, fix)
        )


def commonest_language(clips: Clips) -> int | None:
    named = Counter(clips.index["language"][clips.index["language"] != OPEN_LANGUAGE].tolist())
    return named.most_common(1)[0][0] if named else None


def _digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
