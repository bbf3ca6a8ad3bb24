"""The ds_config.json that Trainer's arguments name. Its `auto` takes their value."""

from dataclasses import replace
from typing import Any

from stoker.importers.conversion import Conversion
from stoker.importers.reading import Config, find_file, read_config

OWN = "deepspeed."
SCHEDULES = {"warmupdecaylr": "linear", "warmuplr": "constant"}


def convert(old: Conversion, config: Config, each: int, accumulated: int) -> None:
    if name := old.take("deepspeed"):
        file = read_config(find_file(name, config.path))
        old.add(replace(file, notes=[f"With DeepSpeed's config, {name}."]), OWN)
    _agrees(old, "train_micro_batch_size_per_gpu", "train.batch_size", each)
    _agrees(old, "gradient_accumulation_steps", "train.batch_size", accumulated)
    _agrees(old, "train_batch_size", "train.batch_size")
    _agrees(old, "gradient_clipping", "train.clip")
    if old.has(f"{OWN}optimizer"):
        # DeepSpeed's Adam decays as AdamW does.
        old.put(
            "train.optimizer",
            old.choose(f"{OWN}optimizer.type", {"adamw": "adamw", "adam": "adamw"}, "adamw"),
        )
        old.only(f"{OWN}optimizer.params.adam_w_mode", bool, True)
        for key in ("lr", "betas", "weight_decay"):
            _agrees(old, f"optimizer.params.{key}", f"train.{key}")
        _agrees(old, "optimizer.params.eps", "train.eps", old.keys.get("train.eps", 1e-8))
    if old.has(f"{OWN}scheduler"):
        _scheduler(old)
    own = "zero_* fp16 bf16 bfloat16 activation_checkpointing communication_data_type *.torch_adam"
    old.idle("speed and memory are planned for the device", " ".join(OWN + key for key in own.split()))
    own = "steps_per_print wall_clock_breakdown tensorboard scheduler.params.last_batch_iteration"
    old.idle("checkpoints go by time, and every step is logged", " ".join(OWN + key for key in own.split()))


def _scheduler(old: Conversion) -> None:
    old.put("train.schedule", old.choose(f"{OWN}scheduler.type", SCHEDULES, "warmupdecaylr"))
    old.put("train.warmup", old.take("warmup_steps", float) or old.take("warmup_ratio", float, 0))
    shape = old.choose(f"{OWN}scheduler.params.warmup_type", {"log": "log", "linear": None}, "log")
    old.put("train.warmup_shape", shape)
    _agrees(old, "scheduler.params.warmup_min_lr", "train.warmup", 0)
    _agrees(old, "scheduler.params.warmup_max_lr", "train.lr")
    _agrees(old, "scheduler.params.warmup_num_steps", "train.warmup")
    _agrees(old, "scheduler.params.total_num_steps", "train.steps")
    old.note("DeepSpeed's scheduler overrides lr_scheduler_type, and by default warms up logarithmically.")
    old.note("The schedule ends with the run. DeepSpeed counts steps of its own, and can end on a rate of 0.")


def _agrees(old: Conversion, key: str, into: str, expected: Any = None) -> None:
    expected, value = old.keys.get(into) if expected is None else expected, old.take(OWN + key, Any, "auto")
    if value != "auto" and old.take(OWN + key, list[float] | float) != expected:
        fix = 'Write "auto"' + ", or give --gpus" * (key == "train_batch_size")
        old.refuse(OWN + key, f"it is {value}, and Trainer's arguments make it {expected}", fix)
    old.put(into, old.keys.get(into))
