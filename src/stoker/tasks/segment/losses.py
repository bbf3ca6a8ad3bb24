"""The loss terms, summed in fp32."""

import torch
from torch import Tensor

from stoker.tasks.segment.classes import IGNORED
from stoker.tasks.segment.spec import SegmentTrain

SMOOTH = 1e-6


def loss_terms(logits: Tensor, batch: dict[str, Tensor], train: SegmentTrain) -> dict[str, Tensor]:
    weights, labels = batch["class_weights"], batch["labels"].flatten(1)
    is_known = labels != IGNORED
    ids = (labels * is_known).long()
    # With the classes first, the softmax runs along the pixels, which vectorises.
    log_odds = logits.to(torch.float32, memory_format=torch.contiguous_format).flatten(2).log_softmax(1)
    own, terms = log_odds.gather(1, ids[:, None])[:, 0], {}
    if train.loss != "dice":
        # A sure pixel's factor would have no finite gradient below a gamma of 1.
        focus = (-own.expm1()).clamp(min=SMOOTH) ** train.focal_gamma if train.loss == "focal" else 1
        terms["pixel"] = -(own * focus * weights[ids] * is_known).sum()
    if train.loss in ("dice", "ce_dice"):
        terms["dice"] = _dice(log_odds, own, ids, is_known, batch["pixels"], weights)
    return terms


def _dice(
    log_odds: Tensor, own: Tensor, ids: Tensor, is_known: Tensor, truth: Tensor, weights: Tensor
) -> Tensor:
    """Image by image, a weighted mean over the classes that its mask shows."""
    predicted = (log_odds.exp() * is_known[:, None]).sum(2)
    hits = torch.zeros_like(truth).scatter_add(1, ids, own.exp() * is_known)
    shown = weights * (truth > 0)
    missed = 1 - 2 * hits / (predicted + truth).clamp(min=SMOOTH)
    return (missed * shown / shown.sum(1, keepdim=True).clamp(min=SMOOTH)).sum()
