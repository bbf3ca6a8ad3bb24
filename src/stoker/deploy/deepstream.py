"""Writes the labels and the nvinfer config that DeepStream needs beside an ONNX file."""

import re
from pathlib import Path
from typing import Any

from stoker.deploy.options import OnnxOptions, deepstream_files
from stoker.tasks.vision import Interface

NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}
CLASSIFIER, SEGMENTER, RAW_TENSORS = 1, 2, 100


def write(
    model: Path,
    interface: Interface,
    steps: dict[str, Any],
    size: tuple[int, int],
    is_dense: bool,
    options: OnnxOptions,
) -> dict[str, Any]:
    labels, config = deepstream_files(model)
    # A classifier's labels share one line.
    names = (re.sub(r"[\s;]+", " ", label) for label in interface.labels)
    labels.write_text(("\n" if is_dense else ";").join(names) + "\n", encoding="utf-8")
    keys: dict[str, Any] = {
        "gie-unique-id": 1,
        "onnx-file": model.name,
        "labelfile-path": labels.name,
        "batch-size": options.batch_size or 1,
        "network-mode": NETWORK_MODES[options.dtype],
        "infer-dims": f"3;{size[0]};{size[1]}",
        "model-color-format": 0,
        "net-scale-factor": f"{1 / (255 * steps['std'][0]):.10g}",
        "offsets": ";".join(f"{255 * mean:.10g}" for mean in steps["mean"]),
        "maintain-aspect-ratio": 0,
        "scaling-filter": 1,  # bilinear
        "num-detected-classes": len(interface.labels),
        "output-blob-names": options.output,
    }
    if options.output == "ids":
        keys |= {"network-type": RAW_TENSORS, "output-tensor-meta": 1}
    elif is_dense:
        keys |= {"network-type": SEGMENTER, "segmentation-threshold": 0.0, "segmentation-output-order": 0}
    else:
        keys |= {"network-type": CLASSIFIER, "classifier-threshold": 0.0}
    caveat = (
        interface.framing
        and f"nvinfer stretches whole frames, and this model expects them {interface.framing}."
    )
    lines = [
        *([f"# {caveat}"] if caveat else []),
        "[property]",
        *(f"{key}={value}" for key, value in keys.items()),
    ]
    config.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return {"labels": labels.name, "config": config.name, "caveat": caveat}
