"""Runs stoker, and a peer that takes stoker's spec and its own switches, as whole commands."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean
from subprocess import SubprocessError
from typing import NamedTuple

import yaml
from measure import measure
from runs import STOKER, summary

TRIAL_STEPS = 3
# What stoker does for itself on a CPU: glibc keeps freed memory, and oneDNN its kernels.
KEPT_HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "8192",
}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    figures: dict


def run_stoker(task: str, keys: list[str], run: Path | None = None) -> tuple[Result, dict]:
    """With an empty cache. Also returns the spec with its defaults."""
    with tempfile.TemporaryDirectory() as folder:
        run = run or Path(folder) / "run"
        command = [*STOKER, "train", task, *keys, f"run.dir={run}"]
        seconds, peak, _ = measure(command, Path(folder), {"STOKER_CACHE": f"{folder}/cache"})
        result = Result(seconds, peak, summary(run))
        print("stoker", *keys[-2:], seconds, peak, result.figures["best"], file=sys.stderr)
        return result, yaml.safe_load((run / "spec.yaml").read_text())


def cells(results: list[Result], scores: list[dict], names: tuple[str, ...]) -> list[str]:
    times = [result.seconds for result in results]
    row = [
        f"{mean(times):.0f} ({min(times):.0f}-{max(times):.0f})",
        f"{max(one.peak_bytes for one in results) / 1e9:.1f}",
    ]
    return row + [spread([one[name] for one in scores]) for name in names]


def spread(values: list[float]) -> str:
    return f"{mean(values):.1%} ({', '.join(f'{100 * value:.1f}' for value in values)})"


class Peer(NamedTuple):
    script: str

    def run(self, spec: dict, switches: dict) -> Result:
        command = [
            sys.executable,
            str(Path(__file__).with_name(self.script)),
            json.dumps(spec),
            json.dumps(switches),
        ]
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak, output = measure(command, Path(folder), switches["environment"])
        result = Result(seconds, peak, json.loads(output.splitlines()[-1]))
        print(self.script, switches, result, file=sys.stderr)
        return result

    def tune(self, spec: dict, start: dict, changes: list[dict]) -> dict:
        """Keeps each change that makes a step faster."""
        best, least = start, float("inf")
        for change in [{}, *changes]:
            try:
                seconds = self.run(spec, best | change | {"trial_steps": TRIAL_STEPS}).figures["step_seconds"]
            except SubprocessError as error:  # such as a lack of memory
                print(f"{self.script} fails with {change}: {str(error)[-300:]}", file=sys.stderr)
                continue
            if seconds < least:
                best, least = best | change, seconds
        return best
