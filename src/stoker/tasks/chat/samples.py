"""A split's examples, as the engine asks for them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from stoker.tasks.chat.labels import Example
from stoker.tasks.chat.packing import lay_out
from stoker.tasks.chat.store import TokenStore
from stoker.tasks.protocol import Batch, Samples, Step, Unit

AMPLE_CPU_TOKENS = 2048
ANSWERS_READ, MOST_CHOICES = 1000, 30
TEXT_PROMPT = 16  # tokens of a plain text that a showcase goes on from


class Part(NamedTuple):
    store: TokenStore
    positions: np.ndarray
    weight: float


class ChatSamples(Samples):
    """`packs` if the model takes examples end to end. `shown` of them illustrate each validation."""

    def __init__(self, parts: Sequence[Part], packs: bool, shown: int = 0) -> None:
        self.parts, self._packs, self._shown = parts, packs, shown
        self.index = np.concatenate([part.store.index[part.positions] for part in parts])
        self.lengths = self.index["length"]
        self.longest = int(self.lengths.max(initial=1))
        self._ends = np.cumsum([len(part.positions) for part in parts])
        self.fingerprint = xxhash.xxh3_128_hexdigest(self.index["digest"].tobytes())
        self.ample_on_a_cpu = max(1, AMPLE_CPU_TOKENS // self.longest) if packs else 1
        self._cost = 1.0

    def __len__(self) -> int:
        return len(self.index)

    def example(self, index: int) -> Example:
        store, position = self._locate(index)
        return store.example(position)

    def name(self, index: int) -> str:
        store, position = self._locate(index)
        return store.place(position)

    def units(self, indices: np.ndarray, step: Step | None) -> list[Unit]:
        """Longest first, so that padded neighbours are alike."""
        ordered = indices[np.argsort(-self.lengths[indices], kind="stable")]
        return [
            Unit(position, (int(index),), self.lengths[index] / self.longest if self._packs else None)
            for position, index in enumerate(ordered)
        ]

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        tensors, facts = lay_out([self.example(unit.indices[0]) for unit in units], self._packs)
        return Batch(tensors, len(units), {"tokens": len(tensors["targets"])}, facts=facts)

    def largest(self, count: int) -> np.ndarray:
        return np.resize(np.argsort(-self.lengths, kind="stable")[:count], count)

    def sources(self) -> list[tuple[int, float]]:
        return [(len(part.positions), part.weight) for part in self.parts]

    def mapped_bytes(self) -> int:
        return 5 * int(self.lengths.sum())

    def cost(self, step: Step) -> float:
        return self._cost

    def expect_batches_of(self, size: int) -> None:
        self._cost = float(self.lengths.mean() / self.lengths[self.largest(min(size, len(self)))].mean())

    def showcase(self) -> Batch | None:
        return Batch({}, 0, facts={"pairs": self.openings(self._shown)}) if self._shown else None

    def chance_loss(self) -> float | None:
        """Where there are only a few answers, as in multiple choice: the loss of guessing among them."""
        examples = map(
            self.example, np.unique(np.linspace(0, len(self) - 1, min(len(self), ANSWERS_READ)).astype(int))
        )
        answers = Counter(tuple(tokens[trained.astype(bool)].tolist()) for tokens, trained in examples)
        if not 1 < len(answers) <= min(MOST_CHOICES, answers.total() / 2):
            return None
        surprise = sum(count * math.log(answers.total() / count) for count in answers.values())
        return surprise / sum(count * len(answer) for answer, count in answers.items())

    def openings(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """First prompts with their answers, from the shorter half of the examples."""
        shorter = np.argsort(self.lengths, kind="stable")[: max(count, len(self) // 2)]
        pairs = []
        for place in np.unique(np.linspace(len(shorter) - 1, 0, count).astype(int)):
            tokens, trained = self.example(int(shorter[place]))
            start = int(trained.argmax())
            end = start + int(np.append(trained[start:], False).argmin())
            start = min(TEXT_PROMPT, end - 1) if start == 1 else start
            pairs.append((tokens[:start], tokens[start:end]))
        return pairs

    def _locate(self, index: int) -> tuple[TokenStore, int]:
        number = int(np.searchsorted(self._ends, index, side="right"))
        part = self.parts[number]
        return part.store, int(part.positions[index - self._ends[number] + len(part.positions)])
