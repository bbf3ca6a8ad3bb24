"""Rewrites an fp32 ONNX file in fp16 or int8. Its input and output stay as they are."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx.numpy_helper import from_array, to_array
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import Tensor

from stoker.deploy.graph import INPUT

NUDGE = 2**-20  # of a scale: enough to tell it from its twin, and too little to matter


def to_fp16(path: Path) -> None:
    model = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.topological_sort()  # the casts are added at the end
    onnx.save(model.model, path)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Tensor], size: int) -> None:
        self._feeds = (
            {INPUT: part[torch.arange(size) % len(part)].numpy()}
            for batch in batches
            for part in batch.split(size)
        )

    def get_next(self) -> Any:
        return next(self._feeds, None)


def to_int8(path: Path, calibration: Iterable[Tensor], batch_size: int | None) -> None:
    """Symmetric QDQ with float biases, as TensorRT needs."""
    quantization.quantize_static(
        onnx.load(path),
        path,
        _Calibration(calibration, batch_size or 1),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QInt8,
        weight_type=quantization.QuantType.QInt8,
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "DedicatedQDQPair": True,
        },
    )
    model = onnx.load(path)
    _keep_pairs_apart(model.graph)
    onnx.save(model, path)


def _keep_pairs_apart(graph: Any) -> None:
    """onnxruntime leaves in float whatever shares its input's QDQ pair, and merges pairs that are equal."""
    stored, readers, seen = {one.name: one for one in graph.initializer}, defaultdict(list), Counter[str]()
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    for quantize in (node for node in graph.node if node.op_type == "QuantizeLinear"):
        source, restores = quantize.input[0], readers[quantize.output[0]]
        if twins := seen[source]:
            scale, name = to_array(stored[quantize.input[1]]), f"{quantize.output[0]}_scale"
            graph.initializer.append(from_array(scale * np.float32(1 + twins * NUDGE), name))
            for node in (quantize, *restores):
                node.input[1] = name
        seen[source] += 1
