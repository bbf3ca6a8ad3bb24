"""An image network as its exported file computes it, and that file as a network again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.deploy.options import OnnxOptions
from stoker.errors import InputError, import_extra
from stoker.hardware import core_count
from stoker.spec_vision import VisionData

Inputs = dict[str, Tensor]  # `images` come first


def rows(inputs: Inputs, chosen: Any) -> Inputs:
    return {name: tensor[chosen] for name, tensor in inputs.items()}


def feeds(inputs: Inputs, size: int) -> Iterator[dict[str, np.ndarray]]:
    """Batches of exactly this size. The last one is filled up with repeats."""
    for part in torch.arange(len(inputs["images"])).split(size):
        filled = rows(inputs, part[torch.arange(size) % len(part)])
        yield {name: tensor.contiguous().numpy() for name, tensor in filled.items()}


def open_session(path: Path, providers: tuple[str, ...] = ("CPUExecutionProvider",)) -> Any:
    runtime = import_extra("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = core_count()  # by itself it counts the host's cores, not a container's
    options.log_severity_level = 3
    available = [name for name in providers if name in runtime.get_available_providers()]
    try:
        return runtime.InferenceSession(path, options, providers=available)
    except Exception as error:  # onnxruntime's errors share no base
        raise InputError(f"{path.name} cannot be loaded as ONNX: {error}") from None


class Graph(nn.Module):
    """DeepStream scales all colours alike, so for it the graph evens out their deviations itself."""

    def __init__(self, model: nn.Module, data: VisionData, options: OnnxOptions) -> None:
        super().__init__()
        assert data.std
        self.model, self.options = model, options
        self.std = (round(sum(data.std) / 3, 6),) * 3 if options.deepstream else data.std
        gain = torch.tensor(self.std) / torch.tensor(data.std)
        self.gain = None if self.std == data.std else gain[:, None, None]
        self.eval()

    def input_for(self, inputs: Inputs) -> Inputs:
        return inputs | {"images": (inputs["images"] / (1 if self.gain is None else self.gain)).contiguous()}

    def forward(self, images: Tensor, *others: Tensor) -> Tensor:
        logits = self.model(images if self.gain is None else images * self.gain, *others)
        if self.options.output == "ids":
            return logits.argmax(1).to(torch.int32)  # DeepStream has no int64
        return logits.softmax(1) if self.options.output == "probabilities" else logits


class ExportedModel(nn.Module):
    """Takes and gives what the model does, so that the task's own validation scores the file."""

    def __init__(self, graph: Graph, path: Path, classes: int) -> None:
        super().__init__()
        self._input_for, self._options = graph.input_for, graph.options
        self._session, self._classes = open_session(path), classes

    def run(self, inputs: Inputs) -> Tensor:
        count = len(inputs["images"])
        outputs = [
            self._session.run(None, feed)[0] for feed in feeds(inputs, self._options.batch_size or count)
        ]
        return torch.from_numpy(np.concatenate(outputs)[:count])

    def forward(self, *tensors: Tensor) -> Tensor:
        names = (given.name for given in self._session.get_inputs())
        output = self.run(self._input_for(dict(zip(names, tensors, strict=True))))
        if self._options.output == "ids":
            return nn.functional.one_hot(output.long(), self._classes).movedim(-1, 1).float()
        return output.clamp(min=1e-30).log() if self._options.output == "probabilities" else output
