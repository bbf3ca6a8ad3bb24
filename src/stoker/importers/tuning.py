"""What the tools for chat tuning share."""

from typing import Any

from stoker.importers.conversion import Conversion

CHATML = ("chatml", "qwen", "yi", "internlm2", "intern2", "minicpm3")
MODELS_OWN = ("tokenizer_default", "model")


def put_lora(
    old: Conversion,
    is_on: bool,
    rank: int,
    alpha: float | None,
    dropout: float,
    targets: list[str] | None = None,
) -> None:
    """With the tool's defaults. Without an `alpha`, that is twice the rank."""
    if not is_on:
        old.put("model.lora", "none")
        old.idle("all weights train", "lora_*")
        return
    rank = old.take("lora_rank", int, rank)
    lora: dict[str, Any] = {"rank": rank, "alpha": old.take("lora_alpha", float, alpha or 2 * rank)}
    lora["dropout"] = old.take("lora_dropout", float, dropout)
    old.put("model.lora", lora | ({"targets": targets} if targets else {}))


def put_template(old: Conversion, name: str | None) -> None:
    old.put("data.template", "chatml" if name and name.lower() in CHATML else None)
    if name and name.lower() in CHATML:
        old.note("No system prompt is added to rows that have none.")
    elif name and name.lower() not in MODELS_OWN:
        old.note(
            f"The model's own template takes the place of {name}, and may differ. `stoker check` shows it."
        )


def put_holdout(old: Conversion, key: str) -> None:
    size = old.take(key, float, 0)
    old.put("data.holdout", size if 0 < size < 1 else None)
    if "data.val" not in old.keys and not 0 < size < 1:
        old.note("stoker holds out its own share for validation. data.val=none trains on everything.")


def common_columns(old: Conversion, key: str, columns: list[dict[str, str]]) -> dict[str, str] | None:
    if any(own != columns[0] for own in columns):
        old.refuse(key, "these sets name their columns differently", "Give them the same names")
    return columns[0] or None
