"""Numbers as people read them."""

import re
from collections.abc import Mapping

EXCERPT = 160
# Words in the names of the metrics that are shares.
SHARES = frozenset("accuracy precision recall f1 iou miou wer cer match moderate depth".split())  # noqa: SIM905


def duration(seconds: float) -> str:
    whole = round(seconds)
    if whole < 100:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60:02d} s"
    return f"{whole // 3600} h {whole % 3600 // 60:02d} min"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def metric(name: str, value: float | None) -> str:
    """A count as it is, a share as a percentage, and anything else to four places."""
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.2%}" if is_share(name) else f"{value:.4f}"


def is_share(name: str) -> bool:
    return not name.endswith("loss") and any(word in SHARES for word in name.split("_"))


def metrics(values: Mapping[str, float], *names: str) -> str:
    return ", ".join(
        f"{name} {metric(name, values[name])}" for name in dict.fromkeys(names) if name in values
    )


def printable(text: str) -> str:
    """Text from a user's data or a model, without the codes that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def generation(example: Mapping[str, str]) -> str:
    def excerpt(text: str) -> str:
        line = printable(" ".join(text.split()))
        return line if len(line) <= EXCERPT else f"{line[:EXCERPT]}..."

    return f"  > {excerpt(example['input'])}\n    {excerpt(example['output'])}"
