"""Chooses the device and the precision that it is fast at."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from stoker import wording
from stoker.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # glibc's malloc.h
KEEP_HEAP = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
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
        return psutil.virtual_memory().total

    def peak_memory(self) -> int:
        if self.place.type == "cuda":
            return torch.cuda.max_memory_allocated(self.place)
        if self.place.type == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Process-wide settings for many passes in a row. The caller's own come back afterwards."""
        benchmark = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        # glibc returns each large tensor to the system, and the next pass pays a fault for every page.
        self._set_heap(KEEP_HEAP)
        try:
            with torch.random.fork_rng([self.place] if self.place.type == "cuda" else []):
                yield
        finally:
            torch.backends.cudnn.benchmark = benchmark
            self._set_heap(USUAL_HEAP)

    def release_memory(self) -> None:
        """Hands back the heap's gaps, which pile up when the shapes of the passes change."""
        self._set_heap({})

    def _set_heap(self, options: dict[int, int]) -> None:
        if self.place.type == "cpu" and platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL(None)
            for option, value in options.items():
                libc.mallopt(option, value)
            libc.malloc_trim(0)


def choose_device(wanted: str = "auto", precision: str = "auto") -> Device:
    kind, warning = wanted, None
    if wanted in ("auto", "cuda"):
        usable, warning = _probe_cuda()
        if wanted == "cuda" and not usable:
            raise InputError(f"run.device=cuda cannot be used. {warning or 'No CUDA GPU was found.'}")
        kind = "cuda" if usable else "mps" if torch.backends.mps.is_available() else "cpu"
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
    return Device(
        torch.device(kind), fastest if precision == "auto" else precision, name, [warning] if warning else []
    )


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
