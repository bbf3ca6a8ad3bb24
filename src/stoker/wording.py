"""Numbers as people read them."""

from collections.abc import Mapping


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
    """A count as it is, a loss to four places, and any other metric as a percentage."""
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if name.endswith("loss") else f"{value:.2%}"


def metrics(values: Mapping[str, float], *names: str) -> str:
    return ", ".join(
        f"{name} {metric(name, values[name])}" for name in dict.fromkeys(names) if name in values
    )
