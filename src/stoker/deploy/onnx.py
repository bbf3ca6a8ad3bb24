"""Writes an ONNX file, and keeps it only if onnxruntime gives the model's own outputs."""

import json
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.deploy import deepstream
from stoker.deploy.graph import ExportedModel, Graph, Inputs, rows
from stoker.deploy.options import OnnxOptions
from stoker.errors import InputError, StokerError, import_extra
from stoker.tasks.vision import Boxes, VisionTask

TOLERANCE = 1e-3  # of the largest output
TIED_IDS = 1e-3  # the share of ids that rounding may turn
# How far a narrowed file may be from the model: in the outputs' own spread, or as a share of the ids.
NARROW_TOLERANCE = {"fp16": 0.05, "int8": 0.5}
FIRST_DYNAMO_OPSET = 18


def export_onnx(
    task: VisionTask,
    model: nn.Module,
    options: OnnxOptions,
    example: Inputs,
    calibration: Callable[[], Iterable[Inputs]],
    out: Path,
) -> tuple[ExportedModel, dict[str, Any]]:
    """`example` and `calibration` give the task's `inputs`."""
    import_extra("onnxruntime", "export")
    import_extra("onnxscript", "export")
    from stoker.deploy import narrowing

    graph, interface, data = (
        Graph(task.deployed(model), task.spec.data, options),
        task.interface(),
        task.spec.data,
    )
    example, classes = graph.input_for(example), len(interface.labels)
    preprocessing = (
        {"exif_transpose": True, "colour": "RGB", "interpolation": "bilinear", "antialias": True}
        | interface.preprocessing
        | {"divide_by": 255, "mean": data.mean, "std": graph.std, "layout": "NCHW"}
    )
    metadata = {"labels": interface.labels, "preprocessing": preprocessing}
    if boxes := interface.boxes:
        metadata["columns"] = boxes.columns
    with _quiet():
        _convert(graph, example, metadata, out)
        exported = ExportedModel(graph, out, classes)
        result = _compare(graph, exported, example, "fp32", boxes)
        if options.dtype != "fp32":
            if options.dtype == "fp16":
                narrowing.to_fp16(out, bool(boxes))
            else:
                narrowing.to_int8(out, map(graph.input_for, calibration()), options.batch_size, bool(boxes))
            out.with_name(f"{out.name}.data").unlink(missing_ok=True)
            exported = ExportedModel(graph, out, classes)
            result = _compare(graph, exported, example, options.dtype, boxes)
    if options.deepstream:
        is_dense = exported(example["images"][:1]).ndim > 2
        result["deepstream"] = deepstream.write(out, interface, preprocessing, task.size, is_dense, options)
    return exported, result | {"dtype": options.dtype}


@contextmanager
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _convert(graph: Graph, example: Inputs, metadata: dict[str, Any], out: Path) -> None:
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    options = graph.options
    # The exporter would take a batch of one for a constant.
    inputs = tuple(rows(example, [0] * (options.batch_size or 2)).values())
    names: dict[str, Any] = {
        "input_names": list(example),
        "output_names": [options.output],
        "opset_version": options.opset,
    }
    free = None if options.batch_size else {0: "batch"}
    try:
        if options.opset and options.opset < FIRST_DYNAMO_OPSET:
            axes = dict.fromkeys([*example, options.output], free) if free else None
            torch.onnx.export(graph, inputs, out, dynamic_axes=axes, dynamo=False, **names)
            model = onnx_ir.load(out)
        else:
            others = ((free,) * (len(inputs) - 1),) if len(inputs) > 1 else ()
            program = torch.onnx.export(
                graph, inputs, dynamic_shapes=(free, *others), dynamo=True, verbose=False, **names
            )
            assert program
            model = program.model
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"This model cannot be exported: {cause}. Try another --opset or --batch-size."
        ) from None
    if options.opset not in (None, model.opset_imports[""]):
        raise InputError(f"This model cannot be written in opset {options.opset}. Leave out --opset.")
    ClearMetadataAndDocStringPass()(model)  # each node records a stack trace, with local paths
    model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    is_large = sum(weight.nbytes for weight in graph.parameters()) > 1.5e9  # a protobuf ends at 2 GB
    onnx_ir.save(model, out, external_data=f"{out.name}.data" if is_large else None)


def _compare(
    graph: Graph, exported: ExportedModel, example: Inputs, dtype: str, boxes: Boxes | None
) -> dict[str, Any]:
    each = list(range(len(example["images"])))
    with torch.no_grad():
        outputs = torch.cat([graph(*rows(example, [row]).values()) for row in each])
    batches, differences = [each[:1], each + each[:2]], []
    for batch in batches:
        actual, expected = exported.run(rows(example, batch)), outputs[batch]
        if boxes and actual.shape == expected.shape:
            actual, expected = boxes.paired(actual, expected)
        if actual.shape != expected.shape:
            difference, is_close = torch.inf, False
        elif not expected.is_floating_point():
            difference = float((actual != expected).float().mean())
            # One image may be the very one that rounding turns.
            is_close = difference <= NARROW_TOLERANCE.get(dtype, TIED_IDS) or (
                dtype != "fp32" and len(batch) == 1
            )
        else:
            difference = float((actual - expected).abs().max())
            is_close = difference <= TOLERANCE * max(1.0, float(expected.abs().max()))
            is_close |= bool(
                (actual - expected).square().mean().sqrt() <= NARROW_TOLERANCE.get(dtype, 0) * expected.std()
            )
        if not is_close:
            raise StokerError(
                f"In onnxruntime, a batch of {len(batch)} in {dtype} differs from the model "
                f"by {difference:.3g}. "
                f"Nothing was written. Try another {'--opset' if dtype == 'fp32' else '--dtype'}."
            )
        differences.append(difference)
    sizes, difference = [len(batch) for batch in batches], max(differences)
    verdict = f"within {difference:.1e} of the model"
    if graph.options.output == "ids":
        verdict = f"{1 - difference:.2%} of the ids are the model's"
    if graph.options.batch_size:
        sizes = [graph.options.batch_size]
    verdict += f" in batches of {' and '.join(map(str, sizes))}"
    return {"runtime": "onnxruntime", "verdict": verdict, "batch_sizes": sizes, "max_difference": difference}
