"""Times the steps of a peer that is built on transformers' Trainer."""

import time

import torch
from transformers import TrainerCallback


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def figures(self) -> dict:
        """Without the first step, which also picks kernels."""
        result = {"step_seconds": (self.times[-1] - self.times[0]) / (len(self.times) - 1)}
        return result | (
            {"gpu_bytes": torch.cuda.max_memory_allocated()} if torch.cuda.is_available() else {}
        )
