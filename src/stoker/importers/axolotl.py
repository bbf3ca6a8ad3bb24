"""Axolotl's YAML for supervised tuning."""

from pathlib import Path
from typing import Any

from stoker.importers.conversion import REQUIRED, Conversion, local_path, name_or_folder
from stoker.importers.reading import Config
from stoker.importers.trainer import convert_arguments
from stoker.importers.tuning import common_columns, put_holdout, put_lora, put_template

ALIASES = {
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "lr_scheduler_kwargs.min_lr_rate": "cosine_min_lr_ratio",
    "lora_rank": "lora_r",
}
FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
FIELDS = {
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "response",
    "field_system": "system",
}
SPEED_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin")
DEFAULT_WARMUP = 0.03


def convert(old: Conversion, config: Config) -> None:
    old.task, old.tool, old.aliases = "chat", "Axolotl", ALIASES
    old.put("model.name", name_or_folder(name := old.take("base_model", str, REQUIRED)))
    old.only("base_model_config", str, name)
    old.put("model.tokenizer", name_or_folder(old.take("tokenizer_config")))
    old.put("model.adapter", name_or_folder(old.take("lora_model_dir")))
    adapter = old.choose("adapter", {"none": None, "lora": "lora", "qlora": "qlora"}, "none")
    old.put("model.quantize", "nf4" if old.take("load_in_4bit", bool) or adapter == "qlora" else None)
    targets, takes_all = old.take("lora_target_modules", list[str]), old.take("lora_target_linear", bool)
    put_lora(old, bool(adapter), rank=8, alpha=16, dropout=0, targets=None if takes_all else targets)
    old.put("model.new_tokens", old.take("tokens", list[str]))
    _data(old)
    old.put("data.max_length", old.take("sequence_len", int))
    put_holdout(old, "val_set_size")
    old.put("train.patience", old.take("early_stopping_patience", int))
    for key in ("micro_batch_size", "learning_rate"):
        old.require(key)
    convert_arguments(old, config, ("loss",), schedule="cosine")
    if not (old.has("num_epochs") or "train.steps" in old.keys):
        old.put("train.epochs", 1)
    if not (old.has("warmup_steps") or old.has("warmup_ratio")):
        old.put("train.warmup", DEFAULT_WARMUP)
    for key in ("train_on_inputs", "peft_use_dora", "peft_use_rslora", "gptq", "lora_fan_in_fan_out"):
        old.only(key, bool, False)
    if all(str(name).endswith(SPEED_PLUGINS) for name in config.tree.get("plugins") or ()):
        old.idle("speed and memory are planned for the device", "plugins")
    if old.take("sample_packing", bool):
        old.note("The old batch counted packed rows, and this one counts examples. Raise it to match.")
    old.put("", None)
    for reason, patterns in {
        "the base is in 16 bits, or with model.quantize=nf4 in 4": "load_in_8bit",
        "the tokenizer's own are used, and the rows of new ones train": "special_tokens lora_modules_to_save",
        "the model's config names them": "model_type tokenizer_type is_*_derived_model",
        "validation goes by epochs, or by train.eval_every": """
            evals_per_epoch eval_table_* eval_max_new_tokens""",
        "checkpoints go by time, and every step is logged": """
            saves_per_epoch save_first_step debug strict loss_watchdog_*""",
        "the same command resumes, and another trainer's checkpoint cannot be": """
            auto_resume_from_checkpoints""",
        "speed and memory are planned for the device": """
            *_attention flash_attn_* eval_sample_packing pad_to_sequence_len dataset_prepared_path
            dataset_processes dataset_num_proc eval_batch_size lora_*_kernel liger_* cut_cross_entropy
            float16 bfloat16 tokenizer_use_fast""",
    }.items():
        old.idle(reason, patterns)


def _data(old: Conversion) -> None:
    old.require("datasets.0.path")
    columns, template = [], old.take("chat_template")
    for role, key in (("train", "datasets"), ("val", "test_datasets")):
        sources = []
        for own in old.items(key):
            sources += _sources(old, own)
            columns.append(_columns(old, own))
            template = old.take(f"{own}chat_template") or old.take(f"{own}conversation") or template
        old.put(f"data.{role}", sources or None)
    old.put("data.columns", common_columns(old, "datasets", columns))
    put_template(old, template)


def _sources(old: Conversion, own: str) -> list[Any]:
    path, files = old.take(f"{own}path", str, REQUIRED), old.take(f"{own}data_files", list[str] | str)
    split = old.take(f"{own}split") or old.take(f"{own}train_on_split", str, "train")
    old.idle("a file's suffix tells its kind", f"{own}ds_type")
    if files and (path in ("json", "csv", "parquet") or Path(path).exists()):
        return [local_path(name) for name in (files if isinstance(files, list) else [files])]
    if path.lower().endswith(FILE_SUFFIXES) or Path(path).exists():
        return [local_path(path)]
    if files or "[" in split:
        key = f"{own}data_files" if files else f"{own}split"
        old.refuse(key, "stoker reads whole splits from the Hub", "Download that part, or use data.limit")
    subset = old.take(f"{own}name")
    return [{"hub": path} | ({"config": subset} if subset else {}) | {"split": split}]


def _columns(old: Conversion, own: str) -> dict[str, str]:
    """Empty where stoker knows the rows by their keys."""
    old.only(f"{own}type", str, "chat_template", "alpaca", "sharegpt", "completion")
    if old.take(f"{own}type") == "alpaca":
        old.note("Alpaca rows are put in the model's chat template, not in Alpaca's own prompt.")
    for key, names in (("role", ("role", "from")), ("content", ("content", "value"))):
        old.only(f"{own}message_property_mappings.{key}", str, *names)
        old.only(f"{own}message_field_{key}", str, *names)
    for role, names in (
        ("user", ("user", "human")),
        ("assistant", ("assistant", "gpt")),
        ("system", ("system", "system")),
    ):
        old.only(f"{own}roles.{role}", set[str], set(names), *({name} for name in names))
    old.only(f"{own}roles_to_train", set[str], {"assistant"}, {"gpt"}, {"assistant", "gpt"})
    old.only(f"{own}train_on_eos", str, "turn")
    columns = {role: name for key, role in FIELDS.items() if (name := old.take(f"{own}type.{key}"))}
    if (messages := old.take(f"{own}field_messages")) not in (None, "messages", "conversations"):
        columns["messages"] = messages
    return columns | ({"text": text} if (text := old.take(f"{own}field", str, "text")) != "text" else {})
