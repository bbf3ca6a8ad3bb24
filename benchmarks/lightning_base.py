"""What the Lightning peers share: AdamW with warm-up and decay, clipping, and the steps' times."""

import math
import time

import lightning
import torch
from timm.optim import param_groups_weight_decay

UNTIMED_STEPS = 4
TUNED_TRAINER = {
    "precision": "bf16-mixed",
    "benchmark": True,
    "num_sanity_val_steps": 0,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trial_trainer(steps: int) -> dict:
    return {"max_steps": steps, "limit_val_batches": 0, "enable_checkpointing": False}


class Module(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module, spec: dict, tuned: bool) -> None:
        super().__init__()
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.network, self.settings, self.tuned = network.to(memory_format=self.layout), spec["train"], tuned
        self.step_ends: list[float] = []

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.contiguous(memory_format=self.layout))

    def on_train_batch_end(self, *_args: object) -> None:
        self.step_ends.append(time.perf_counter())

    def step_seconds(self) -> float:
        timed = self.step_ends[UNTIMED_STEPS:]
        return (timed[-1] - timed[0]) / (len(timed) - 1)

    def configure_optimizers(self) -> dict:
        settings = self.settings
        groups = param_groups_weight_decay(
            self.network, settings["weight_decay"], getattr(self.network, "no_weight_decay", set)()
        )
        optimizer = torch.optim.AdamW(groups, settings["lr"], settings["betas"], fused=self.tuned or None)
        total = self.trainer.estimated_stepping_batches
        warmup = max(1, round(settings["warmup"] * total))

        def factor(done: int) -> float:
            if done < warmup:
                return (done + 1) / warmup
            progress = (done - warmup) / (total - warmup)
            return (
                1 - progress if settings["schedule"] == "linear" else (1 + math.cos(math.pi * progress)) / 2
            )

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, **_settings: object) -> None:
        # Lightning's own clipping refuses a fused optimizer.
        torch.nn.utils.clip_grad_norm_(self.parameters(), self.settings["clip"])
