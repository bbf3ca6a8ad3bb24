"""From tiles to classes at the original's own resolution."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stoker.nn.pixels import normalize
from stoker.tasks.segment.framing import Tile
from stoker.tasks.segment.spec import SegmentData

TILES_AT_A_TIME = 4
SCORES_AT_A_TIME = 1 << 26


def calls_for(tiles: int, images: int) -> int:
    return -(-tiles // max(images, TILES_AT_A_TIME))


def core_logits(
    model: Callable[[Tensor], Tensor], images: Tensor, tiles: Sequence[Tile], calls: int, data: SegmentData
) -> Iterator[Tensor]:
    """Classes x height x width for each tile. The model is called `calls` times, whatever there is to do."""
    own = iter(tiles)
    for part in images.tensor_split(calls):
        logits = model(normalize(part if len(part) else images[:1], data))
        for scores in logits[: len(part)]:
            yield scores[:, *next(own).core].float()


def likeliest(logits: Tensor, tile: Tile) -> Tensor:
    """Scores are enlarged, not classes, so edges stay smooth. A few classes at a time bound the memory."""
    size = [span.stop - span.start for span in tile.target]
    count = max(1, SCORES_AT_A_TIME // (size[0] * size[1]))
    best, ids = interpolate(logits[None, :count], size, mode="bilinear")[0].max(0)
    for start in range(count, len(logits), count):
        scores, others = interpolate(logits[None, start : start + count], size, mode="bilinear")[0].max(0)
        ids, best = torch.where(scores > best, others + start, ids), torch.maximum(scores, best)
    return ids.to(torch.uint8)
