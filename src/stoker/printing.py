"""The commands' results as text."""

from collections.abc import Sequence
from textwrap import indent
from typing import Any

from stoker import wording
from stoker.errors import Fault
from stoker.runs.folder import Run

MAX_CLASSES_IN_MATRIX = 20
Rows = list[list[str]]


def _table(rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left, the others to the right."""
    cells = [[wording.printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def outcome(run: Run) -> str:
    summary, name = run.summary, run.read_spec({}).train.metric
    best = summary["best"]
    scores = wording.metrics(best, name, "loss") or "not validated"
    test = f"; test {wording.metrics(summary['test'], name)}" if "test" in summary else ""
    return f"{run}: {scores} at step {best['step']} of {summary['steps']}{test}"


def plain_rows(values: dict[str, Any]) -> Rows:
    return [
        [name, wording.metric(name, value)]
        for name, value in values.items()
        if not isinstance(value, dict | list)
    ]


def detail_tables(values: dict[str, Any]) -> dict[str, Rows]:
    tables = {}
    if per_class := values.get("per_class"):
        rows = [[label, *(wording.metric(*item) for item in row.items())] for label, row in per_class.items()]
        tables["By class"] = [["class", *next(iter(per_class.values()))], *rows]
    if ap := values.get("ap"):
        columns = [(points, level) for points in ("R40", "R11") for level in ("easy", "moderate", "hard")]
        rows = [
            [
                f"{name} {kind} at IoU {values['min_iou'][name]:g}",
                *(f"{own[one][other]:.2%}" for one, other in columns),
            ]
            for name, kinds in ap.items()
            for kind, own in kinds.items()
            if own
        ]
        tables["Average precision"] = [["AP", *map(" ".join, columns)], *rows]
    return tables


def finding_tables(findings: dict[str, Any]) -> dict[str, Rows]:
    """Each class's part of each split."""
    return {
        title: [
            ["class", *splits],
            *(
                [name, *(f"{own[name]:{form}}" for own in splits.values())]
                for name in next(iter(splits.values()))
            ),
        ]
        for title, key, form in (("Pixels", "pixel_shares", ".2%"), ("Objects", "objects", ","))
        if (splits := findings.get(key))
    }


def metrics(values: dict[str, Any]) -> str:
    blocks = [_table(plain_rows(values)), *map(_table, detail_tables(values).values())]
    if "confusion_matrix" in values and len(per_class := values["per_class"]) <= MAX_CLASSES_IN_MATRIX:
        counts = [[label, *row] for label, row in zip(per_class, values["confusion_matrix"], strict=True)]
        blocks.append(_table([["true \\ predicted", *per_class], *counts]))
    blocks += values.get("notes", [])
    if examples := values.get("generations") or values.get("worst"):
        blocks.append("\n".join(map(wording.generation, examples)))
    return "\n\n".join(blocks)


def check(result: dict[str, Any]) -> str:
    lines = ["Data    " + ", ".join(f"{count:,} {name}" for name, count in result["samples"].items())]
    if result["parameters"]:
        lines.append(
            f"Model   {result['parameters']:,} parameters, {result['trainable_parameters']:,} trained"
        )
    if plan := result["plan"]:
        host = f", and {wording.gigabytes(size)} on the host" if (size := plan["host_memory_bytes"]) else ""
        lines += [
            f"Plan    {wording.counted(plan['steps'], 'step')} of {plan['batch_size']} samples, "
            f"{plan['precision']} on {plan['device']}",
            f"Layout  {plan['layout']}. {plan['reason'] if plan['fits'] else 'It does not fit.'}",
            f"Memory  roughly {wording.gigabytes(plan['memory_bytes'])} "
            f"of {wording.gigabytes(plan['device_memory_bytes'])} in each process{host}",
            f"Time    roughly {wording.duration(plan['seconds'])}",
        ]
    lines += [
        f"{title:8}{indent(_table(rows), ' ' * 8).lstrip()}" for title, rows in finding_tables(result).items()
    ]
    lines.append(f"Faults  {len(result['faults']) or 'none'}")
    lines += [f"  {Fault(**fault)}" for fault in result["faults"]]
    if "example" in result:
        lines += [
            "Example, with the loss on what is in ⟦brackets⟧:",
            indent(wording.printable(result["example"]), "  "),
        ]
    return "\n".join([*lines, *result["notes"], *(f"Warning: {warning}" for warning in result["warnings"])])


def export(result: dict[str, Any]) -> str:
    lines = [f"{result['path']}: in {result['runtime']}, on {result['compared_on']}, {result['verdict']}"]
    if name := result.get("metric"):
        own, original = (wording.metric(name, result[key]) for key in ("file_metric", "run_metric"))
        lines.append(f"{name}: {own} for the file, {original} for the run")
    if files := result.get("deepstream"):
        lines.append(f"Beside it: {files['labels']} and {files['config']}. {files['caveat'] or ''}".rstrip())
    return "\n".join(lines)


def pruning(result: dict[str, Any]) -> str:
    name = result["metric"]
    columns = [
        [
            side,
            f"{(own := result[side])['parameters']:,}",
            f"{own['operations'] / 1e9:.3g} GFLOP",
            f"{own['latency_ms']:.3g} ms",
            wording.metric(name, own[name]),
        ]
        for side in ("before", "after")
    ]
    rows = zip(["", "parameters", "operations", "latency", name], *columns, strict=True)
    return f"{result['run']}: {result['ratio']:.1%} of the parameters removed\n{_table(list(rows))}"


def latency(result: dict[str, Any]) -> str:
    rows = [
        [name.removesuffix("_ms"), f"{value:.2f} ms"]
        for name, value in result.items()
        if name.endswith("_ms")
    ]
    calls = wording.counted(result["calls"], "call")
    return f"{calls} at batch {result['batch_size']}, in {result['runtime']}\n{_table(rows)}"
