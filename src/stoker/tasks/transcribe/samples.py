"""A split's clips, joined into Whisper's windows for training and alone for validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from stoker.errors import Fault
from stoker.media.audio import RATE
from stoker.media.encoded import BadFile
from stoker.media.store import DecodedStore
from stoker.seeding import Stream, generator
from stoker.tasks.protocol import Batch, Samples, Step, Unit
from stoker.tasks.transcribe.spec import TranscribeTrain
from stoker.tasks.transcribe.vocabulary import Vocabulary

# Of each clip: its source and recording, its span there, its language, and its transcript's tokens.
INDEX = np.dtype(
    [
        ("part", "i4"),
        ("recording", "i4"),
        ("start", "i8"),
        ("length", "i4"),
        ("language", "i4"),
        ("tokens", "i4"),
        ("digest", "u8"),
        ("speaker", "u8"),
        ("lead", "i4"),  # the silence at its start
        ("tail", "i4"),
    ]
)
TIMED_TOKENS = 3  # that a clip may add to a window besides its text: its own two, and a cut-off clip's
CUT_OFF_SHARE = 0.75  # of the timed windows end within a clip, as the windows of a long recording do
LEAST_CUT_OFF = RATE // 2
TRIES = 8
AMPLE_CPU_WINDOWS = 2
DECODED_PER_WINDOW, MOST_DECODED = 12, 64
HOP, TIME_MASK, FEATURE_MASKS = 160, 20, 2
MULTIPLE = 16  # of the decoder's length, so that kernels meet the same few shapes again


class Texts:
    """Many strings in two arrays."""

    def __init__(self, texts: Sequence[str]) -> None:
        encoded = [text.encode(errors="surrogateescape") for text in texts]
        self._bytes, self._ends = b"".join(encoded), np.cumsum([0, *map(len, encoded)])

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._ends[index] : self._ends[index + 1]].decode(errors="surrogateescape")


@dataclass
class Clips:
    stores: list[DecodedStore]
    index: np.ndarray
    texts: list[str]
    places: list[str]

    def subset(self, mask: np.ndarray) -> "Clips":
        kept = np.flatnonzero(mask).tolist()
        return Clips(
            self.stores, self.index[mask], [self.texts[at] for at in kept], [self.places[at] for at in kept]
        )


class Window(NamedTuple):
    audio: np.ndarray
    tokens: list[int]  # from the start token to the end token
    clips: list[int]


class Speech(Samples):
    """`weights` are those of the sources."""

    ample_on_a_cpu = AMPLE_CPU_WINDOWS

    def __init__(
        self, clips: Clips, vocabulary: Vocabulary, train: TranscribeTrain, weights: Sequence[float] = ()
    ) -> None:
        self._stores, self.index, self._vocabulary, self._train = clips.stores, clips.index, vocabulary, train
        self._texts, self._places, self._weights = Texts(clips.texts), Texts(clips.places), weights
        self._least = self.index["length"] - (self.index["lead"] + self.index["tail"]) * bool(train.trim)
        self._cost: float | None = None
        self.fingerprint = xxhash.xxh3_128_hexdigest(self.index["digest"].tobytes())

    def __len__(self) -> int:
        return len(self.index)

    def name(self, index: int) -> str:
        return self._places[index]

    def text(self, index: int) -> str:
        return self._texts[index]

    def audio(self, index: int) -> np.ndarray:
        """Raises BadFile."""
        part, recording, start, length, *_ = self.index[index].item()
        return self._stores[part].values(recording)[start : start + length, 0, 0]

    def sources(self) -> list[tuple[int, float]]:
        sizes = np.bincount(self.index["part"], minlength=len(self._weights)).tolist()
        return list(zip(sizes, self._weights, strict=True))

    def shards(self) -> np.ndarray:
        own = (self.index["recording"][self.index["part"] == part] for part in range(len(self._stores)))
        return np.concatenate(
            [store.shards(positions) for store, positions in zip(self._stores, own, strict=True)]
        )

    def mapped_bytes(self) -> int:
        return sum(store.mapped_bytes for store in self._stores)

    def largest(self, count: int) -> np.ndarray:
        return np.resize(np.argsort(-self._least, kind="stable")[:count], count)

    def validation_pass(self, micro_batch: int) -> int:
        """Without gradients a window takes far less memory, and decoding needs a batch to be fast."""
        return min(MOST_DECODED, DECODED_PER_WINDOW * micro_batch)

    def cost(self, step: Step) -> float:
        if not self._train.join:
            return 1.0
        if self._cost is None:
            size = min(self._train.batch_size or 1, len(self))
            usual = np.linspace(0, len(self) - 1, size).astype(int)
            self._cost = len(self.units(usual, step)) / len(self.units(self.largest(size), step))
        return self._cost

    def units(self, indices: np.ndarray, step: Step | None) -> list[Unit]:
        """Longest first, each clip joins the first window that has room, and its language."""
        if step is None or not self._train.join:
            return [
                Unit(position, (int(index),), 1.0 if step else None) for position, index in enumerate(indices)
            ]
        vocabulary = self._vocabulary
        most_tokens = vocabulary.most_labels - len(vocabulary.prefix(0, timed=False)) - 1
        windows: list[list[int]] = []
        rooms: list[list[int]] = []
        for index in indices[np.argsort(-self._least[indices], kind="stable")].tolist():
            length, (language, tokens) = self._least[index], self.index[["language", "tokens"]][index].item()
            tokens += TIMED_TOKENS
            fits = (
                at
                for at, room in enumerate(rooms)
                if length <= room[0] and tokens <= room[1] and language == room[2]
            )
            if (at := next(fits, len(rooms))) == len(rooms):
                windows.append([])
                rooms.append([vocabulary.window, most_tokens, language])
            windows[at].append(index)
            rooms[at][:2] = rooms[at][0] - length, rooms[at][1] - tokens
        return [Unit(position, tuple(window), 1.0) for position, window in enumerate(windows)]

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        skipped: list[Fault] = []
        rngs = [
            generator(self._train.seed, Stream.AUGMENT, step.number, unit.position) if step else None
            for unit in units
        ]
        made = [(self._window(unit, rng, skipped), rng) for unit, rng in zip(units, rngs, strict=True)]
        if not (windows := [window for window, _ in made if window.clips]):
            return Batch({}, 0, skipped=skipped)
        width = min(
            self._vocabulary.most_labels,
            -(-max(len(one.tokens) - 1 for one in windows) // MULTIPLE) * MULTIPLE,
        )
        inputs, picks = np.full((len(windows), width), self._vocabulary.end), []
        for row, window in enumerate(windows):
            inputs[row, : len(window.tokens) - 1] = window.tokens[:-1]
            picks.append(row * width + np.arange(len(window.tokens) - 1))
        arrays = {
            "audio": np.stack([window.audio for window in windows]),
            "inputs": inputs,
            "picks": np.concatenate(picks),
            "targets": np.concatenate([window.tokens[1:] for window in windows]),
        }
        if step and self._train.spec_augment:
            masks = [self._masks(rng) for window, rng in made if window.clips and rng]
            arrays["masked_frames"], arrays["masked_bands"] = map(np.stack, zip(*masks, strict=True))
        clips = [index for window in windows for index in window.clips]
        facts: dict[str, Any] = {}
        if step is None:
            facts = {"references": list(map(self.text, clips)), "names": list(map(self.name, clips))}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return Batch(tensors, len(clips), {"tokens": len(arrays["targets"])}, skipped, facts)

    def _window(self, unit: Unit, rng: np.random.Generator | None, skipped: list[Fault]) -> Window:
        vocabulary, audio = self._vocabulary, np.zeros(self._vocabulary.window, np.int16)
        order = rng.permutation(unit.indices).tolist() if rng else list(unit.indices)
        language, needed = int(self.index["language"][order[0]]), self.index["tokens"][order].sum()
        has_room = (
            needed + TIMED_TOKENS * len(order) + len(vocabulary.prefix(0, False)) < vocabulary.most_labels
        )
        timed = bool(rng and rng.random() < (self._train.timestamps or 0) and has_room)
        clips: list[int] = []
        tokens, filled = vocabulary.prefix(language, timed), 0
        # Only as much of the clips' silences is left out as the window needs.
        lengths = self.index["length"][order].sum()
        share = max(0, lengths - vocabulary.window) / max(1, lengths - self._least[order].sum())
        for index in order:
            try:
                sound = self.audio(index)
            except BadFile as error:
                skipped.append(Fault(self.name(index), str(error), "Restore its recording"))
                continue
            lead, tail = (math.ceil(share * size) for size in self.index[["lead", "tail"]][index].item())
            sound = sound[lead : len(sound) - tail]
            # Alone, a transcript is as transformers labels it. Whisper's own segments begin with a space.
            (words,) = vocabulary.encode([" " * (timed or bool(clips)) + self.text(index)])
            audio[filled : filled + len(sound)] = sound
            tokens += (
                [vocabulary.timestamp(filled), *words, vocabulary.timestamp(filled + len(sound))]
                if timed
                else words
            )
            clips.append(index)
            filled += len(sound)
        if (
            timed
            and rng
            and clips
            and rng.random() < CUT_OFF_SHARE
            and self._cut_off(audio[filled:], language, order, rng)
        ):
            tokens.append(
                vocabulary.timestamp(filled)
            )  # a start alone says that the next window begins there
        return Window(audio, [*tokens, vocabulary.end], clips)

    def _cut_off(self, room: np.ndarray, language: int, order: list[int], rng: np.random.Generator) -> bool:
        """Fills the room with the start of a longer clip: a nearby one, which a stream has at hand."""
        for index in ((order[0] + rng.integers(-TRIES, TRIES + 1, TRIES)) % len(self)).tolist():
            entry = self.index[index]
            if entry["length"] - LEAST_CUT_OFF > len(room) >= LEAST_CUT_OFF and entry["language"] == language:
                try:
                    room[:] = self.audio(index)[: len(room)]
                except BadFile:
                    continue
                return True
        return False

    def _masks(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """SpecAugment: the frames to hide, and the bands, each as two shares of the way up the spectrum."""
        share, frames = self._train.spec_augment, np.zeros(self._vocabulary.window // HOP, bool)
        for start in rng.integers(len(frames), size=rng.poisson(share * len(frames) / (TIME_MASK / 2))):
            frames[start : start + rng.integers(TIME_MASK + 1)] = True
        widths = rng.uniform(0, share, FEATURE_MASKS)
        lows = rng.uniform(0, 1 - widths)
        return frames, np.stack([lows, lows + widths], 1).astype(np.float32)
