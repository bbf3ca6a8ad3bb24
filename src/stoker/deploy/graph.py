"""An image network as its exported file computes it, and that file as a network again."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.deploy.options import OnnxOptions
from stoker.errors import InputError, import_extra
from stoker.hardware import core_count
from stoker.spec_vision import VisionData

INPUT = "images"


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

    def input_for(self, normalised: Tensor) -> Tensor:
        return (normalised if self.gain is None else normalised / self.gain).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images if self.gain is None else images * self.gain)
        if self.options.output == "ids":
            return logits.argmax(1).to(torch.int32)  # DeepStream has no int64
        return logits.softmax(1) if self.options.output == "probabilities" else logits


class ExportedModel(nn.Module):
    """Takes and gives what the model does, so that the task's own validation scores the file."""

    def __init__(self, graph: Graph, path: Path, classes: int) -> None:
        super().__init__()
        self._input_for, self._options = graph.input_for, graph.options
        self._session, self._classes = open_session(path), classes

    def run(self, images: Tensor) -> Tensor:
        size, outputs = self._options.batch_size or len(images), []
        for part in images.split(size):
            filled = part[torch.arange(size) % len(part)].contiguous()
            outputs.append(torch.from_numpy(self._session.run(None, {INPUT: filled.numpy()})[0][: len(part)]))
        return torch.cat(outputs)

    def forward(self, normalised: Tensor) -> Tensor:
        output = self.run(self._input_for(normalised))
        if self._options.output == "ids":
            return nn.functional.one_hot(output.long(), self._classes).movedim(-1, 1).float()
        return output.clamp(min=1e-30).log() if self._options.output == "probabilities" else output
