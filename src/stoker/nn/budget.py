"""Decides how wide each group of channels stays."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from stoker.errors import InputError
from stoker.nn.channels import Group

RATIO_TOLERANCE = 0.02
MULTIPLES = (16, 8, 4, 2, 1)  # vector units and tensor cores take 16 channels at a time
# Most parameters lie in layers that take little time, so operations must fall too: by this much of the ratio.
OPERATIONS_SHARE = 0.8
# Until they do, the groups' costs are drawn together: 1 makes all groups alike.
LEVELLINGS = (0, 0.125, 0.25, 0.5, 1)
PARAMETERS, OPERATIONS = 0, 1

Widths = dict[Group, int]


class _Ledger:
    """What narrower groups save, as shares of the network's parameters and of its operations."""

    def __init__(self, groups: list[Group], parameters: int, operations: dict[Any, float]) -> None:
        self.widths = {group: group.width for group in groups}
        self.saved = 0.0, 0.0
        self._total, self._total_operations, self._operations = (
            parameters,
            sum(operations.values()),
            operations,
        )
        self._left: dict[Any, tuple[float, float]] = defaultdict(lambda: (1, 1))  # of inputs, and of outputs

    def saving(self, group: Group, width: int) -> tuple[float, float]:
        parameters = operations = 0.0
        for layer, (inputs, outputs) in self._after(group, width).items():
            had_inputs, had_outputs = self._left[layer]
            share = had_inputs * had_outputs - inputs * outputs
            operations += share * self._operations.get(layer, 0)
            for weight in layer.parameters(recurse=False):
                parameters += weight.numel() * (share if weight.ndim > 1 else had_outputs - outputs)
        return parameters / self._total, operations / self._total_operations

    def narrow(self, group: Group, width: int) -> None:
        parameters, operations = self.saving(group, width)
        self.saved = self.saved[PARAMETERS] + parameters, self.saved[OPERATIONS] + operations
        self._left |= self._after(group, width)
        self.widths[group] = width

    def _after(self, group: Group, width: int) -> dict[Any, tuple[float, float]]:
        left: dict[Any, tuple[float, float]] = {}
        for member in group.members:
            inputs, outputs = left.get(member.layer, self._left[member.layer])
            gone = len(member.places) / member.layer.weight.shape[member.axis]
            gone *= (self.widths[group] - width) / group.width
            left[member.layer] = (inputs, outputs - gone) if member.is_output else (inputs - gone, outputs)
        return left


def widths_for_ratio(
    costs: dict[Group, Tensor],
    parameters: int,
    operations: dict[Any, float],
    ratio: float,
    multiple: int | None,
) -> Widths:
    nearest = 0.0
    for step in [multiple] if multiple else MULTIPLES:
        fitting = []
        for levelling in LEVELLINGS:
            ranked = {
                group: (own / own.median() ** levelling).sort(descending=True).values.tolist()
                for group, own in costs.items()
            }
            ledger = _Ledger(list(costs), parameters, operations)
            _narrow(ledger, ranked, step, ratio, OPERATIONS, OPERATIONS_SHARE * ratio)
            _narrow(ledger, ranked, step, ratio, PARAMETERS, ratio)
            nearest = min(nearest, share := ledger.saved[PARAMETERS], key=lambda one: abs(one - ratio))
            if share and abs(share - ratio) <= RATIO_TOLERANCE:
                fitting.append(ledger)
                if ledger.saved[OPERATIONS] >= OPERATIONS_SHARE * ratio:
                    break
        if fitting:
            return max(fitting, key=lambda ledger: ledger.saved[OPERATIONS]).widths
    fix = "Lower model.prune.multiple, or change the ratio" if multiple else "Choose another ratio"
    raise InputError(
        f"Removing whole channels and heads of this model comes no nearer to {ratio:.1%} of its parameters "
        f"than {nearest:.1%}: channels under a layer norm or a grouped convolution stay, and so do the heads "
        f"of any attention but a plain ViT's. {fix}."
    )


def _narrow(
    ledger: _Ledger, ranked: dict[Group, list[float]], multiple: int, ratio: float, what: int, wanted: float
) -> None:
    """Takes one step at a time: that which costs least for what it saves."""

    def next_width(group: Group) -> int:
        step = 1 if group.holds_bundles else multiple
        return (ledger.widths[group] - 1) // step * step

    def price(group: Group) -> float:
        cost = sum(ranked[group][(width := next_width(group)) : ledger.widths[group]])
        return cost / max(ledger.saving(group, width)[what], 1e-12)

    prices = {group: price(group) for group in ranked if next_width(group)}
    while prices and ledger.saved[what] < wanted:
        del prices[group := min(prices, key=prices.__getitem__)]
        then = ledger.saved[PARAMETERS] + ledger.saving(group, next_width(group))[PARAMETERS]
        # Other steps only make this one save less, so its price needs a look only now.
        if prices and (now := price(group)) > min(prices.values()):
            prices[group] = now
        elif then <= ratio + 0.9 * RATIO_TOLERANCE * ledger.saved[what] / wanted:
            ledger.narrow(group, next_width(group))
            prices |= {group: price(group)} if next_width(group) else {}
