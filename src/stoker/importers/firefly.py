"""Firefly's JSON: of 2023, and with templates and modes since 2024."""

from stoker.importers.conversion import REQUIRED, Conversion, local_path, name_or_folder
from stoker.importers.reading import Config
from stoker.importers.trainer import convert_arguments
from stoker.importers.tuning import put_lora, put_template


def convert(old: Conversion, config: Config) -> None:
    old.task, old.tool = "chat", "Firefly"
    old.put("model.name", name_or_folder(old.take("model_name_or_path")))
    # In 2023 the script chose the mode, and only the configs for QLoRA had its keys.
    usual = "qlora" if any(key.startswith(("lora_", "template_name")) for key in config.tree) else "full"
    if usual == "full" and not old.has("train_mode"):
        old.note("It has no LoRA keys, so all weights train, as with train.py. For QLoRA, add lora_rank.")
    mode = old.choose("train_mode", {mode: mode for mode in ("qlora", "lora", "full")}, usual)
    old.put("model.quantize", "nf4" if mode == "qlora" else None)
    put_lora(old, mode != "full", rank=64, alpha=16, dropout=0.05)
    old.put("data.train", local_path(old.take("train_file", str, REQUIRED)))
    old.put("data.val", local_path(old.take("eval_file")))
    old.put("data.max_length", old.take("max_seq_length", int, REQUIRED))
    if old.choose("task_type", {"sft": True, "pretrain": False}, "sft") and not old.has("template_name"):
        old.put("data.template", "firefly")
    else:
        put_template(old, old.take("template_name"))
    convert_arguments(old, config, ("loss",))
    old.idle("they are for preference tuning", "beta max_prompt_length")
    old.idle("it is free text", "desc")
    old.idle("speed and memory are planned for the device", "tokenize_num_workers")
    old.note("Firefly never validates, even with an eval_file. stoker does, on a holdout if there is none.")
    old.note(
        "An example that is too long loses part of its prompt. Firefly cuts the tail, and the answer with it."
    )
    old.note("The loss is the mean over a step's learnt tokens, not a mean of the micro-batches' means.")
