"""All that a report knows of one run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.files import whole_folder
from stoker.reporting.history import History
from stoker.runs.folder import Run


@dataclass
class Record:
    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]  # by dotted key
    history: History
    scores: dict[str, Any]  # the best model's, in detail
    pictures: list[dict[str, str]]

    @classmethod
    def read(cls, run: Run, name: str, history: History | None = None) -> "Record":
        """The spec is not loaded as one, so a run of someone's own task needs none of their code."""
        summary, model = run.summary, whole_folder(run.model_folder)
        exhibits = _json(run.exhibits_file) or {"scores": model and _json(model / "metrics.json")}
        history = (history or History(run.metrics_file)).refresh()
        return cls(
            name,
            summary,
            run.origin.settings,
            history,
            exhibits["scores"] or {},
            exhibits.get("pictures", []),
        )

    @property
    def metric(self) -> str:
        return self.settings["train.metric"]

    @property
    def best(self) -> dict[str, Any]:
        return self.summary.get("best") or {}


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
