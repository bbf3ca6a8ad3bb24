"""Tensors in a temporary file, which the system can page out without any swap space."""

import tempfile

import torch
from torch import Tensor

from stoker.files import full_disk_explained
from stoker.media.cache import cache_root

LEAST_BYTES = 1 << 20


def spill(tensor: Tensor) -> Tensor:
    """A contiguous copy on the host. A large one lies in a file that goes when the tensor does."""
    if tensor.nbytes < LEAST_BYTES:
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    folder = cache_root()  # the system's temporary folder is often memory itself
    folder.mkdir(parents=True, exist_ok=True)
    with full_disk_explained(folder), tempfile.NamedTemporaryFile(dir=folder, prefix="spill-") as file:
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape)
