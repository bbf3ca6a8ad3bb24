"""Rewrites an fp32 ONNX file in fp16 or int8. Its input and output stay as they are."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from stoker.deploy.graph import Inputs, feeds

NUDGE = 2**-20  # of a scale: enough to tell it from its twin, and too little to matter


def _decoding(model: Any) -> list[str]:
    """The nodes that lead to no convolution."""
    needed, names = set[str](), []
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or needed.intersection(node.output):
            needed.update(node.input)
        else:
            names.append(node.name)
    return names


def to_fp16(path: Path, decodes: bool) -> None:
    """Where the file `decodes` boxes, that part stays in fp32: fp16 cannot count a picture's pixels."""
    source = onnx.load(path)
    kept = _decoding(source) if decodes else []
    model = OnnxModel(convert_float_to_float16(source, keep_io_types=True, node_block_list=kept))
    if decodes:  # the converter has wrapped each kept node in casts through fp16
        model.remove_cascaded_cast_nodes()
        model.model.graph.ClearField("value_info")
    model.topological_sort()  # the casts are added at the end
    onnx.save(model.model, path)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Inputs], size: int) -> None:
        self._feeds = (feed for batch in batches for feed in feeds(batch, size))

    def get_next(self) -> Any:
        return next(self._feeds, None)


def to_int8(path: Path, calibration: Iterable[Inputs], batch_size: int | None, decodes: bool) -> None:
    """Symmetric QDQ with float biases, as TensorRT needs."""
    source = onnx.load(path)
    quantization.quantize_static(
        source,
        path,
        _Calibration(calibration, batch_size or 1),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        nodes_to_exclude=_decoding(source) if decodes else None,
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
