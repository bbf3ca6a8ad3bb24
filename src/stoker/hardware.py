"""Chooses the device and the precision that it is fast at."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from stoker import wording
from stoker.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CGROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # versions 2 and 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # glibc's malloc.h
KEEP_HEAP = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Sharding's buffers would leave gaps as large as all that it saves.
LEAN_HEAP = {M_MMAP_THRESHOLD: 1 << 20}
# Where glibc's own tuning ends up in a program with large arrays.
USUAL_HEAP = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}


@dataclass(frozen=True)
class Device:
    place: torch.device
    precision: str
    name: str
    warnings: list[str]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.precision != "fp32"
        return torch.autocast(self.place.type, self.dtype if mixed else None, enabled=mixed)

    def total_memory(self) -> int:
        if self.place.type == "cuda":
            return torch.cuda.get_device_properties(self.place).total_memory
        return host_memory()

    def usable_memory(self) -> int:
        """What other programs and the driver leave of a GPU to this process."""
        return torch.cuda.mem_get_info(self.place)[0] + torch.cuda.memory_reserved(self.place)

    def peak_memory(self) -> int:
        if self.place.type == "cuda":
            return torch.cuda.max_memory_allocated(self.place)
        if self.place.type == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        if sys.platform == "linux":  # getrusage would count the peak of the program that started this one
            return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    @contextmanager
    def session(self, memory_gb: float | str = "auto", lean: bool = False) -> Iterator[None]:
        """Process-wide settings for many passes in a row. The caller's own come back afterwards."""
        share = None
        if self.place.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.place)
            if not isinstance(memory_gb, str):
                share = torch.cuda.get_per_process_memory_fraction()
                torch.cuda.set_per_process_memory_fraction(min(1.0, memory_gb * 1e9 / self.total_memory()))
        # oneDNN compiles a kernel for each shape, and by default keeps fewer than rows of varied length need.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
        benchmark = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        # glibc returns each large tensor to the system, and the next pass pays a fault for every page.
        self._set_heap(LEAN_HEAP if lean else KEEP_HEAP)
        try:
            with torch.random.fork_rng([self.place] if self.place.type == "cuda" else []):
                yield
        finally:
            torch.backends.cudnn.benchmark = benchmark
            self._set_heap(USUAL_HEAP)
            if share is not None:
                torch.cuda.set_per_process_memory_fraction(share)

    def release_memory(self) -> None:
        """Hands back the heap's gaps, which pile up when the shapes of the passes change."""
        self._set_heap({})

    def _set_heap(self, options: dict[int, int]) -> None:
        if self.place.type == "cpu" and platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL(None)
            for option, value in options.items():
                libc.mallopt(option, value)
            libc.malloc_trim(0)


def host_memory() -> int:
    """The machine's memory, or less where a container or a scheduler limits it."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if name := CGROUP_LIMITS.get(controller):
                for level in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):  # no limit at this level
                        limits.append(int(Path(f"/sys/fs/cgroup/{controller}/{level}/{name}").read_text()))
    return min(limits)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def is_out_of_memory(error: BaseException) -> bool:
    # cuDNN, cuBLAS, MPS and the CPU's allocator each have their own words for it.
    words = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def choose_device(
    wanted: str = "auto", precision: str = "auto", among: tuple[int, int] | None = None
) -> Device:
    """`among` is this process's number on its machine, and the count of processes there."""
    kind, warning = wanted, None
    if wanted == "mps" and among:
        raise InputError("run.device=mps trains in one process. Set run.processes=1.")
    if wanted in ("auto", "cuda"):
        if among and torch.cuda.is_available():
            if among[1] > (gpus := torch.cuda.device_count()):
                raise InputError(
                    f"{among[1]} processes need a GPU each, and this machine has {gpus}. "
                    "Lower run.processes, or set run.device=cpu."
                )
            torch.cuda.set_device(among[0])
        usable, warning = _probe_cuda()
        # One process on the CPU among others on GPUs would hang them all.
        if not usable and among and torch.cuda.is_available():
            raise InputError(f"GPU {among[0]} cannot be used. {warning}")
        if wanted == "cuda" and not usable:
            raise InputError(f"run.device=cuda cannot be used. {warning or 'No CUDA GPU was found.'}")
        kind = "cuda" if usable else "mps" if torch.backends.mps.is_available() and not among else "cpu"
    elif wanted == "mps" and not torch.backends.mps.is_available():
        raise InputError("run.device=mps cannot be used: it needs a Mac with Apple silicon.")

    if kind == "cuda":
        name = torch.cuda.get_device_name()
        fastest = gpu_precision(name, torch.cuda.get_device_capability())
    elif kind == "mps":
        name, fastest = "Apple GPU", "fp32"
    else:
        features = torch.cpu.get_capabilities()
        name = f"CPU, {wording.counted(torch.get_num_threads(), 'thread')}"
        fastest = "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
    place = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    return Device(place, fastest if precision == "auto" else precision, name, [warning] if warning else [])


def gpu_precision(name: str, capability: tuple[int, int]) -> str:
    if capability >= (8, 0):
        return "bf16"
    # The GTX 16 series reports a T4's capability, but has no tensor cores.
    return "fp16" if capability >= (7, 0) and "GTX" not in name else "fp32"


def _probe_cuda() -> tuple[bool, str | None]:
    """Whether CUDA works and, if a GPU is there all the same, why not."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").add_(1).item()
        except RuntimeError as error:
            name, cause = torch.cuda.get_device_name(), str(error).splitlines()[0]
        else:
            return True, None
    elif name := _installed_gpu():
        cause = "it was built without CUDA"
        if torch.version.cuda:
            cause = f"its CUDA {torch.version.cuda} does not work with this driver"
    else:
        return False, None
    return False, (
        f"This machine has a GPU ({name}) that torch {torch.__version__} cannot use: {cause}. "
        "Install a build for it: https://pytorch.org/get-started/locally/"
    )


def _installed_gpu() -> str:
    program = shutil.which("nvidia-smi")
    if program is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    command = [program, "--query-gpu=name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return listing.stdout.partition("\n")[0].strip()
