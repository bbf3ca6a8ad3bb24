"""What an ONNX export can be asked for. It loads without torch, so a mistake is told at once."""

from dataclasses import dataclass
from pathlib import Path

from stoker.errors import InputError

DTYPES = ("fp32", "fp16", "int8")
OPSETS = range(11, 23)
INT8_OPSET = 13  # the first with a scale for each channel
MAX_BATCH = 4096


@dataclass
class OnnxOptions:
    outputs: tuple[str, ...]  # those that the task offers
    dtype: str = "fp32"
    opset: int | None = None
    batch_size: int | None = None  # None leaves it free
    output: str = ""
    deepstream: bool = False

    def __post_init__(self) -> None:
        self.dtype = self.dtype.lower()
        if self.deepstream and "probabilities" not in self.outputs:
            raise InputError("DeepStream has no parser for this task's output. Leave out --deepstream.")
        self.output = self.output.lower() or ("probabilities" if self.deepstream else self.outputs[0])
        for option, value, known in (("dtype", self.dtype, DTYPES), ("output", self.output, self.outputs)):
            if value not in known:
                raise InputError(f"--{option} of an ONNX file is one of {', '.join(known)}, not {value}.")
        least = INT8_OPSET if self.dtype == "int8" else OPSETS[0]
        if self.opset is not None and not least <= self.opset <= OPSETS[-1]:
            raise InputError(f"--opset of an {self.dtype} file is from {least} to {OPSETS[-1]}.")
        if self.deepstream and self.output == "logits":
            raise InputError("DeepStream reads probabilities or ids. Leave out --output logits.")
        require_batch(self.batch_size)


def deepstream_files(model: Path) -> tuple[Path, Path]:
    """The labels and the config."""
    return model.with_suffix(".labels.txt"), model.with_suffix(".nvinfer.txt")


def require_batch(size: int | None) -> None:
    if size is not None and not 1 <= size <= MAX_BATCH:
        raise InputError(f"--batch-size is from 1 to {MAX_BATCH}.")
