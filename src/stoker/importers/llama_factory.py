"""LLaMA-Factory's YAML for supervised tuning, with the dataset_info.json that names its sets."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.importers.conversion import REQUIRED, Conversion, local_path, name_or_folder
from stoker.importers.reading import Config, find_file, read_config
from stoker.importers.trainer import convert_arguments
from stoker.importers.tuning import common_columns, put_holdout, put_lora, put_template

# Its name for a column: stoker's, and what the column is called where no mapping is needed.
COLUMNS = {
    "prompt": ("prompt", "instruction"),
    "query": ("input", "input"),
    "response": ("response", "output"),
    "history": ("history", "history"),
    "system": ("system", "system"),
    "tools": ("tools", "tools"),
    "messages": ("messages", "conversations", "messages"),
}
TAGS = {
    "role": ("from", "role"),
    "content": ("value", "content"),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant"),
    "system": ("system",),
    "observation": ("observation", "tool"),
    "function": ("function_call",),
}


def convert(old: Conversion, config: Config) -> None:
    old.task, old.tool = "chat", "LLaMA-Factory"
    old.only("stage", str, "sft")
    old.put("model.name", name_or_folder(old.take("model_name_or_path")))
    old.put("model.adapter", name_or_folder(old.take("adapter_name_or_path")))
    old.put("model.quantize", old.choose("quantization_bit", {"none": None, "4": "nf4"}, "none"))
    old.only("quantization_method", str, "bnb", "bitsandbytes")
    old.only("quantization_type", str, "nf4")
    has_lora, targets = (
        old.choose("finetuning_type", {"lora": True, "full": False}, "lora"),
        _words(old, "lora_target"),
    )
    put_lora(old, has_lora, rank=8, alpha=None, dropout=0, targets=None if targets == ["all"] else targets)
    old.put("model.new_tokens", _words(old, "add_special_tokens") + _words(old, "new_special_tokens") or None)
    _data(old, config)
    put_template(old, old.take("template"))
    old.put("data.max_length", old.take("cutoff_len", int, 2048))
    if most := old.take("max_samples", int):
        old.put("data.limit", most * len(old.keys.get("data.train", ())))
        old.note("data.limit draws from all sets together. max_samples took the first rows of each.")
    old.put("data.turns", "last" if old.take("mask_history", bool) else None)
    put_holdout(old, "val_size")
    old.put("train.patience", old.take("early_stopping_steps", int))
    convert_arguments(old, config, ("loss",))
    for key in ("train_on_prompt", "use_dora", "use_rslora", "pissa_init", "use_galore", "use_llama_pro"):
        old.only(key, bool, False)
    old.only("double_quantization", bool, True)
    old.only("mix_strategy", str, "concat")
    if any([old.take("packing", bool), old.take("neat_packing", bool)]):
        old.note("The old batch counted packed rows, and this one counts examples. Raise it to match.")
    old.put("", None)
    own = "flash_attn enable_liger_kernel pure_bf16 upcast_* disable_gradient_* preprocessing_* resize_vocab"
    old.idle("speed and memory are planned for the device", f"{own} streaming buffer_size tokenized_path")
    old.idle(
        "report.html has the curves and sample answers", "plot_loss compute_accuracy predict_with_generate"
    )
    old.idle("an import never uploads: add run.push_to or run.log_to", "use_swanlab swanlab_*")


def _words(old: Conversion, key: str, default: Any = "") -> list[str]:
    value = old.take(key, list[str] | str, default)
    return [word.strip() for word in (value.split(",") if isinstance(value, str) else value) if word.strip()]


def _data(old: Conversion, config: Config) -> None:
    info = read_config(
        find_file(str(Path(old.take("dataset_dir", str, "data"), "dataset_info.json")), config.path)
    )
    columns = []
    for role, key in (("train", "dataset"), ("val", "eval_dataset")):
        sources = []
        for name in _words(old, key, REQUIRED if role == "train" else ""):
            if not isinstance(entry := info.tree.get(name), dict):
                raise DataError(info.path, f"it has no data set {name}", f"Add it, or mend {key}")
            old.add(replace(info, tree=entry), own := f"dataset_info.{name}.")
            sources.append(_source(old, own, info.path.parent))
            columns.append(_columns(old, own))
        old.put(f"data.{role}", sources or None)
    old.put("data.columns", common_columns(old, "dataset", columns or [{}]))


def _source(old: Conversion, own: str, folder: Path) -> Any:
    old.only(f"{own}formatting", str, "alpaca", "sharegpt", "openai")
    old.only(f"{own}ranking", bool, False)
    for tag, names in TAGS.items():
        old.only(f"{own}tags.{tag}_tag", str, *names)
    old.idle(
        "the set comes from its file or from the Hugging Face Hub",
        f"{own}ms_hub_url {own}om_hub_url {own}file_sha1",
    )
    if not old.has(f"{own}hf_hub_url"):
        return local_path(str(folder / old.take(f"{own}file_name", str, REQUIRED)))
    source = {"hub": old.take(f"{own}hf_hub_url"), "config": old.take(f"{own}subset")}
    return {key: value for key, value in source.items() if value} | {
        "split": old.take(f"{own}split", str, "train")
    }


def _columns(old: Conversion, own: str) -> dict[str, str]:
    """Empty where stoker knows the rows by their keys."""
    given = {key: name for key in COLUMNS if (name := old.take(f"{own}columns.{key}"))}
    if all(name in COLUMNS[key][1:] for key, name in given.items()):
        return {}
    needed = (
        ("prompt", "response") if old.take(f"{own}formatting", str, "alpaca") == "alpaca" else ("messages",)
    )
    return {COLUMNS[key][0]: name for key, name in ({key: COLUMNS[key][1] for key in needed} | given).items()}
