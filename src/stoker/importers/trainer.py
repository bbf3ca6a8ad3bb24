"""The arguments of transformers' Trainer, which the tools for chat and Whisper all pass on."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from stoker.importers import deepspeed
from stoker.importers.conversion import Conversion, local_path
from stoker.importers.reading import Config

OPTIMIZERS = (
    dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw")
    | dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit")
    | {
        "paged_adamw_32bit": "paged_adamw",
        "paged_adamw_8bit": "paged_adamw_8bit",
        "adamw_anyprecision": "anyprecision",
    }
)
SCHEDULES = {"linear": "linear", "cosine": "cosine", "cosine_with_min_lr": "cosine"} | dict.fromkeys(
    ("constant", "constant_with_warmup"), "constant"
)
IDLE = {
    "speed and memory are planned for the device": """
        fp16* bf16* tf32 half_precision_backend gradient_checkpointing* per_device_eval_batch_size
        dataloader_* eval_accumulation_steps auto_find_batch_size torch_compile* ddp_* fsdp* local_rank
        group_by_length length_column_name preprocessing_num_workers overwrite_cache cache_dir
        use_liger_kernel use_unsloth* torch_empty_cache_steps attn_implementation use_fast_tokenizer
        remove_unused_columns low_cpu_mem_usage""",
    "checkpoints go by time, and every step is logged": """
        save_strategy save_steps save_safetensors save_only_model logging_* log_level* disable_tqdm
        run_name include_num_input_tokens_seen include_tokens_per_second""",
    "stoker always trains, validates and keeps the best model": """
        do_train do_eval load_best_model_at_end greater_is_better eval_on_start prediction_loss_only""",
    "the same command resumes, and another trainer's checkpoint cannot be": """
        overwrite_output_dir resume_from_checkpoint""",
    "an import never uploads: add run.push_to or run.log_to": """
        push_to_hub* hub_* report_to wandb_* mlflow_* use_wandb""",
    "a spec holds no token, and only --trust runs a model's code": """
        use_auth_token token hf_hub_token trust_remote_code""",
    "train.seed also sets the order": "data_seed",
}


def convert_arguments(
    old: Conversion, config: Config, metrics: tuple[str, ...], schedule: str = "linear"
) -> None:
    """`metrics` can pick the best model. `schedule` is the tool's default."""
    _length(old)
    each = old.take("per_device_train_batch_size", int, 8)
    accumulated = old.take("gradient_accumulation_steps", int, 1)
    old.put("train.batch_size", old.batch(each * accumulated))
    old.put("train.seed", old.take("seed", int, 42))
    old.put("train.optimizer", old.choose("optim", OPTIMIZERS, "adamw_torch"))
    old.put("train.lr", old.take("learning_rate", float, 5e-5))
    old.put("train.betas", [old.take("adam_beta1", float, 0.9), old.take("adam_beta2", float, 0.999)])
    old.put("train.eps", old.take("adam_epsilon", float))
    old.put("train.weight_decay", old.take("weight_decay", float, 0.0))
    old.put("train.clip", max(0.0, old.take("max_grad_norm", float, 1.0)))
    _schedule(old, schedule)
    if old.has("deepspeed"):
        deepspeed.convert(old, config, each, accumulated)
    if old.keys["train.warmup"] and "train.warmup_shape" not in old.keys:
        old.note("Warm-up is one step ahead of Trainer's, whose first update has a rate of 0.")
    _validation(old, metrics)
    if folder := old.take("output_dir"):
        old.put("run.dir", local_path(str(Path(folder, "stoker"))))  # the old tool's own files may be there
    old.put("run.keep_checkpoints", old.take("save_total_limit", int) or None)
    old.only("label_smoothing_factor", float, 0.0)
    old.only("neftune_noise_alpha", float, 0.0)
    old.only("model_revision", str, "main")
    old.only("do_predict", bool, False)
    for reason, patterns in IDLE.items():
        old.idle(reason, patterns)


def _length(old: Conversion) -> None:
    if (steps := old.take("max_steps", int, -1)) > 0:
        old.put("train.steps", steps)
        old.idle("max_steps wins", old.aliases.get("num_train_epochs", "num_train_epochs"))
        return
    if (epochs := old.take("num_train_epochs", float, 3)) % 1:
        old.refuse("num_train_epochs", "stoker trains whole epochs", "Round it, or give max_steps")
    old.put("train.epochs", int(epochs))


def _schedule(old: Conversion, default: str) -> None:
    old.put("train.schedule", old.choose("lr_scheduler_type", SCHEDULES, default))
    least = old.take("lr_scheduler_kwargs.min_lr", float)
    floor = old.take("lr_scheduler_kwargs.min_lr_rate", float)
    old.put("train.lr_floor", least / old.keys["train.lr"] if least and old.keys["train.lr"] else floor)
    steps = old.take("warmup_steps", float, 0)
    ratio = old.take("warmup_ratio", Annotated[float, Field(lt=1)], 0)
    has_none = old.take("lr_scheduler_type", str, default).lower() == "constant"
    old.put("train.warmup", 0 if has_none else int(steps) if steps >= 1 else steps or ratio)


def _validation(old: Conversion, metrics: tuple[str, ...]) -> None:
    strategy = old.take("eval_strategy") or old.take("evaluation_strategy", str, "steps")
    steps = old.take("eval_steps", float, 0)
    old.put("train.eval_every", int(steps) if strategy.lower() == "steps" and steps >= 1 else None)
    if old.has("metric_for_best_model"):
        choices = {prefix + name: name for name in metrics for prefix in ("", "eval_")}
        old.put("train.metric", old.choose("metric_for_best_model", choices, metrics[0]))
