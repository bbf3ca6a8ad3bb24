"""The model card of a run."""

import re
from typing import Any

import yaml

from stoker import printing
from stoker.runs.sharing import LOCAL

PIPELINES = {
    "classify": "image-classification",
    "segment": "image-segmentation",
    "detect3d": "object-detection",
    "chat": "text-generation",
    "transcribe": "automatic-speech-recognition",
}


def card(repository: str, spec: dict[str, Any], summary: dict[str, Any], scores: dict[str, Any]) -> str:
    """`spec` is without paths, and `scores` are the model's own."""
    base, task = spec["model"]["name"], spec["task"]
    header: dict[str, Any] = {"tags": ["stoker"]} | (
        {"pipeline_tag": PIPELINES[task]} if task in PIPELINES else {}
    )
    if re.fullmatch(r"[\w.-]+/[\w.-]+", base) and spec["model"].get("pretrained"):
        header["base_model"] = base
    own = {name: value for name, value in scores.items() if name != "step"}
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {repository.rpartition('/')[2]}",
        f"Trained with stoker on {summary['data']['train']['samples']:,} samples. "
        f"This is the model of step {scores['step']:,}, with {summary['parameters']:,} parameters.",
        "## Validation",
        _block(printing.metrics(own)) + "\n\nThis data also picked the model."
        if own
        else "It was not validated.",
    ]
    if summary.get("test") and summary["best"]["step"] == scores["step"]:
        parts += ["## Test", _block(printing.metrics(summary["test"]))]
    parts += [
        "## Spec",
        f"`{LOCAL}` stands for a file or folder that is not published. The curves are in `metrics.jsonl`.",
        _block(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True).rstrip(), "yaml"),
    ]
    return "\n\n".join(parts) + "\n"


def _block(text: str, language: str = "") -> str:
    """No text can end it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
