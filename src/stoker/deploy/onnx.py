"""Writes an ONNX file, and keeps it only if onnxruntime gives the model's own outputs."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.errors import StokerError, import_extra
from stoker.tasks.protocol import Graph

TOLERANCE = 1e-3  # of the largest output


def export_onnx(graph: Graph, out: Path) -> dict[str, Any]:
    runtime = import_extra("onnxruntime", "export")
    import_extra("onnxscript", "export")
    _convert(graph).save(out)  # past 2 GB the weights lie in a second file
    return _compare(graph, runtime.InferenceSession(out, providers=["CPUExecutionProvider"]))


def _convert(graph: Graph) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # The exporter would take a batch of one for a constant.
    example = torch.cat([graph.example[:1]] * 2)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                graph.module.eval(),
                (example,),
                input_names=[graph.input_name],
                output_names=[graph.output_name],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # each node records a stack trace, with local paths
    program.model.metadata_props.update({key: json.dumps(value) for key, value in graph.metadata.items()})
    return program


def _compare(graph: Graph, session: Any) -> dict[str, Any]:
    batches = [graph.example[:1], torch.cat([graph.example, graph.example[:2]])]
    differences = []
    for batch in batches:
        with torch.no_grad():
            expected = graph.module(batch).numpy()
        (actual,) = session.run(None, {graph.input_name: batch.numpy()})
        difference = float(np.abs(actual - expected).max()) if actual.shape == expected.shape else np.inf
        if not difference <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise StokerError(
                f"In onnxruntime, a batch of {len(batch)} differs from the model by {difference:.3g}. "
                "Nothing was written."
            )
        differences.append(difference)
    sizes, difference = [len(batch) for batch in batches], max(differences)
    verdict = f"within {difference:.1e} of the model in batches of {sizes[0]} and {sizes[1]}"
    return {"runtime": "onnxruntime", "verdict": verdict, "batch_sizes": sizes, "max_difference": difference}
