"""Times a whole command, and finds the peak memory of all its processes."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SECONDS_BETWEEN_SAMPLES = 1


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def measure(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> Measurement:
    """Linux only. Workers share pages with their parent, so their memory is summed as proportional sets."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = psutil.Popen(
            command, cwd=folder, env=os.environ | environment, stdout=output, stderr=errors
        )
        ended, family_sizes = threading.Event(), [0]

        def sample() -> None:
            while not ended.wait(SECONDS_BETWEEN_SAMPLES):
                with suppress(psutil.Error):
                    if children := process.children(recursive=True):
                        family_sizes.append(
                            sum(member.memory_full_info().pss for member in [process, *children])
                        )

        threading.Thread(target=sample, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        ended.set()
        output.seek(0)
        errors.seek(0)
        if status:
            raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{errors.read()}")
        return Measurement(seconds, max(usage.ru_maxrss * 1024, *family_sizes), output.read())
