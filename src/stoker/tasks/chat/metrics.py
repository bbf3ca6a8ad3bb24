"""What validation adds up, and the figures that come of it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stoker.nn.head import likeliest
from stoker.tasks.protocol import Metrics

SHORT_ANSWER = 16  # tokens
MOSTLY = 0.9
MOST_LOSS = 700  # e to this power is still a float


def measure(spans: Iterator[Tensor], batch: dict[str, Any]) -> dict[str, Any]:
    """If each of an example's tokens is the likeliest, greedy decoding would match it exactly."""
    targets, losses, guesses, done = batch["targets"], [], [], 0
    for logits in spans:
        logits, wanted = logits.float(), targets[done : done + len(logits), None]
        losses.append(-logits.log_softmax(-1).gather(1, wanted)[:, 0])
        guesses.append(likeliest(logits))
        done += len(logits)
    is_wrong, examples = (torch.cat(guesses) != targets).cpu(), batch["examples"].cpu()
    lengths = examples.bincount()
    return {
        "loss": torch.cat(losses).cpu().double().sum().item(),
        "tokens": len(targets),
        "wrong_tokens": int(is_wrong.sum()),
        "samples": len(lengths),
        "wrong_samples": len(examples[is_wrong].unique()),
        "short_samples": int((lengths <= SHORT_ANSWER).sum()),
    }


def metrics(totals: dict[str, Any], needs_exact_match: bool) -> Metrics:
    tokens, samples = totals["tokens"], totals["samples"]
    loss = totals["loss"] / tokens
    result = {
        "loss": loss,
        "perplexity": math.exp(min(loss, MOST_LOSS)),
        "token_accuracy": 1 - totals["wrong_tokens"] / tokens,
    }
    if needs_exact_match or totals["short_samples"] >= MOSTLY * samples:
        result["exact_match"] = (samples - totals["wrong_samples"]) / samples
    return result | {"tokens": tokens, "samples": samples}
