"""Writes an ONNX file, and keeps it only if onnxruntime gives the model's own outputs."""

import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.errors import InputError, StokerError, import_extra
from stoker.tasks.protocol import Graph

TOLERANCE = 1e-3  # of the largest output


def export_onnx(graph: Graph, out: Path) -> dict[str, Any]:
    runtime = import_extra("onnxruntime", "export")
    import_extra("onnxscript", "export")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-")
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
    with scratch as folder:
        draft = Path(folder) / out.name
        _convert(graph).save(draft)
        result = _compare(graph, runtime.InferenceSession(draft, providers=["CPUExecutionProvider"]))
        # Past 2 GB the weights lie in a second file.
        for file in Path(folder).iterdir():
            file.replace(out.with_name(file.name))
    return result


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
    return {"batch_sizes": [len(batch) for batch in batches], "max_difference": max(differences)}
