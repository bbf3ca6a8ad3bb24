"""Lays examples out for one pass: end to end in one row, or padded in a row each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.tasks.chat.labels import Example

MULTIPLE = 32  # of a row's length, so that kernels meet the same few shapes again


@dataclass(frozen=True)
class Packing:
    """The tokens that all examples begin with stand once, first. Each example's own follow, then padding."""

    prefix: int
    lengths: tuple[int, ...]  # of the examples' own parts, and last of the padding

    @property
    def starts(self) -> np.ndarray:
        return self.prefix + np.cumsum([0, *self.lengths[:-1]])

    def places(self, example: int) -> np.ndarray:
        """Where each of an example's tokens lies in the row."""
        own = self.starts[example] + np.arange(self.lengths[example])
        return np.concatenate([np.arange(self.prefix), own])


def pack(inputs: Sequence[np.ndarray]) -> tuple[Packing, dict[str, np.ndarray]]:
    # Each keeps a token of its own, so that none is empty.
    most = min(map(len, inputs)) - 1 if len(inputs) > 1 else 0
    is_shared = np.all([tokens[:most] == inputs[0][:most] for tokens in inputs], 0)
    prefix = int(np.append(is_shared, False).argmin())
    parts = [tokens[prefix:] for tokens in inputs]
    parts.append(np.zeros(-(prefix + sum(map(len, parts))) % MULTIPLE, inputs[0].dtype))
    lengths = tuple(map(len, parts))
    arrays = {
        "tokens": np.concatenate([inputs[0][:prefix], *parts]),
        "positions": np.concatenate([np.arange(prefix), *(prefix + np.arange(size) for size in lengths)]),
        "owners": np.repeat(np.arange(-1, len(parts)), (prefix, *lengths)),
    }
    return Packing(prefix, lengths), arrays


def lay_out(examples: Sequence[Example], packs: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """`picks` are the positions that have a label, `targets` those labels, and `examples` whose they are."""
    # A position predicts the token after it, so the last token is never an input.
    inputs = [example.tokens[:-1] for example in examples]
    labelled = [np.flatnonzero(example.trained[1:]) for example in examples]
    facts: dict[str, Any] = {}
    if packs:
        facts["packing"], arrays = pack(inputs)
        picks = [facts["packing"].places(number)[own] for number, own in enumerate(labelled)]
    else:
        # Padding follows all that is real, so a causal model cannot see it.
        width = max(map(len, inputs))
        arrays = {
            "tokens": np.stack([np.pad(tokens, (0, width - len(tokens)), "edge") for tokens in inputs]),
            "mask": np.arange(width) < np.array([[len(tokens)] for tokens in inputs]),
        }
        picks = [number * width + own for number, own in enumerate(labelled)]
    arrays |= {
        "picks": np.concatenate(picks),
        "targets": np.concatenate([example.tokens[example.trained] for example in examples]),
        "examples": np.repeat(np.arange(len(examples)), [len(own) for own in labelled]),
    }
    return as_tensors(arrays), facts


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
