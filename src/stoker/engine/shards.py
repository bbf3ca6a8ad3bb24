"""A checkpoint's tensors, through torch.distributed.checkpoint and in its safetensors layout."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.futures import Future

from stoker.engine.team import Team
from stoker.files import checksum, flush

FILE_BYTES = 128 << 20
ALIGNMENT = 64

# Filters are not safe to change from the thread that saves.
warnings.filterwarnings(
    "ignore", "torch.distributed is .*, assuming the intent is to (save|load) in a single"
)


class Piece(NamedTuple):
    """One process's rows of a tensor of `shape`; or, with no shape, a tensor that all hold whole."""

    values: Tensor
    shape: torch.Size | None

    @classmethod
    def of(cls, like: Tensor, values: Tensor) -> "Piece":
        return cls(values, like.shape if isinstance(like, DTensor) else None)


State = dict[str, Piece]


def host_buffers(state: State) -> State:
    """Room for a copy of the state, with every page in place, so that the copy itself is quick."""
    sizes = [piece.values.nbytes + ALIGNMENT for piece in state.values() if not piece.values.is_cuda]
    # numpy asks for huge pages.
    memory, start, buffers = np.ones(sum(sizes), np.uint8), 0, {}
    for name, (values, shape) in state.items():
        if values.is_cuda or not values.numel():
            buffer = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
        else:
            buffer = torch.from_numpy(memory[start : start + values.nbytes]).view(values.dtype)
            start += -(-values.nbytes // ALIGNMENT) * ALIGNMENT
        buffers[name] = Piece(buffer.view(values.shape), shape)
    return buffers


def copy_into(buffers: State, state: State) -> None:
    for name, piece in state.items():
        buffers[name].values.copy_(piece.values, non_blocking=piece.values.is_cuda)
    if any(piece.values.is_cuda for piece in state.values()):
        torch.cuda.synchronize()


def write(state: State, folder: Path, team: Team, after_file: Callable[[], None]) -> dict[str, str]:
    """All processes call this. Returns the checksums of the files that this one wrote."""
    writer = _Writer(folder, team.rank, after_file)
    with _own_errors():
        dcp.save(
            _tensors(state, team), storage_writer=writer, process_group=team.saving, no_dist=team.size == 1
        )
    return writer.checksums


def read(state: State, folder: Path, team: Team) -> set[str]:
    """Fills the state in place, from a checkpoint of any layout. Returns the names that it lacks."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    missing = state.keys() - reader.read_metadata().state_dict_metadata.keys()
    found = {name: piece for name, piece in state.items() if name not in missing}
    with _own_errors():
        dcp.load(_tensors(found, team), storage_reader=reader, no_dist=True)
    return missing


def _tensors(state: State, team: Team) -> dict[str, Any]:
    meshes: dict[str, DeviceMesh] = {}
    tensors = {}
    for name, (values, shape) in state.items():
        if shape is not None and team.size > 1:
            # The mesh only says whose rows these are. Nothing is sent over it.
            if (kind := values.device.type) not in meshes:
                meshes[kind] = DeviceMesh.from_group(team.saving, kind)
            stride = torch.empty(shape, device="meta").stride()
            values = DTensor.from_local(values, meshes[kind], [Shard(0)], shape=shape, stride=stride)
        tensors[name] = values
    return tensors


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # no Exception, and it hides the cause
        raise next(iter(error.failures.values()))[0] from None


class _Writer(dcp.HuggingFaceStorageWriter):
    """torch's own builds each file in memory, twice over, and stops the training thread while it does."""

    def __init__(self, folder: Path, rank: int, after_file: Callable[[], None]) -> None:
        super().__init__(str(folder), save_distributed=True)
        self._folder, self._rank, self._after_file = folder, rank, after_file
        self.checksums: dict[str, str] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        tensors: dict[str, Tensor] = {}
        offsets, size, addresses = {}, 0, set[int]()
        for number, item in enumerate(plan.items, 1):
            values = planner.resolve_data(item)
            assert isinstance(values, Tensor) and item.tensor_data
            values = values.cpu().contiguous()
            # safetensors refuses two names for the same memory, as tied weights are.
            is_tied = values.data_ptr() in addresses
            addresses.add(values.data_ptr())
            tensors[item.index.fqn] = values.clone() if is_tied else values
            offsets[item.index.fqn] = {"saved_offsets": item.tensor_data.chunk.offsets}
            size += values.nbytes
            if size >= FILE_BYTES or number == len(plan.items):
                file = self._folder / f"rank-{self._rank:05d}-{len(self.checksums):05d}.safetensors"
                save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(offsets)})
                self.checksums[file.name] = checksum(file)
                flush(file, uncache=True)
                tensors, offsets, size = {}, {}, 0
                self._after_file()
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done
