"""Fills the page. Its template escapes all text, and the page may load nothing from outside."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import jinja2

from stoker import printing, wording
from stoker.reporting import charts, sections, verdict
from stoker.reporting.charts import Chart
from stoker.reporting.record import Record

MARK = '<meta name="generator" content="stoker">'
MOST_METRICS = 40


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("stoker.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    script = files("stoker.reporting").joinpath("hover.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    modules = {
        "charts": charts,
        "printing": printing,
        "sections": sections,
        "verdict": verdict,
        "wording": wording,
    }
    return environment.get_template(
        "page.html", globals=modules | {"script": script, "script_digest": digest}
    )


def render(records: Sequence[Record]) -> str:
    metrics = list(dict.fromkeys(record.metric for record in records))
    names = dict.fromkeys(name for record in records for name in record.history.names("val"))
    others = [name for name in names if name not in (*metrics, "loss")][:MOST_METRICS]
    main = [_chart(records, name, "val") for name in metrics if name != "loss"]
    if len(records) == 1:
        main.append(_chart(records, "loss", "train", "val"))
    else:
        main += [_chart(records, "loss", split) for split in ("train", "val")]
    main += [_chart(records, name, "train") for name in charts.TRAINING_NAMES]
    more = [_chart(records, name, "val") for name in others]
    is_same_data = len({str(record.summary["data"].get("val")) for record in records}) == 1
    return _template().render(
        records=records,
        main=list(filter(None, main)),
        more=list(filter(None, more)),
        is_same_data=is_same_data,
    )


def _chart(records: Sequence[Record], name: str, *splits: str) -> Chart | None:
    if len(records) == 1:
        curves = [(split, int(split == "val"), records[0].history.curve(split, name)) for split in splits]
        return charts.chart(charts.TRAINING_NAMES.get(name, name), name, curves)
    curves = [
        (record.name, number, record.history.curve(splits[0], name)) for number, record in enumerate(records)
    ]
    return charts.chart(charts.TRAINING_NAMES.get(name, f"{splits[0]} {name}"), name, curves)
