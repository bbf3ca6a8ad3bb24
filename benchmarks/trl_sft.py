"""The peer of the chat benchmark: TRL's SFTTrainer on a stoker spec, with the switches given as JSON.

It tokenises the rows itself, and supervises each answer up to its stop token, as stoker does.
"""

import json
import sys
from pathlib import Path

import torch
from clock import Clock
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def tokenised(path: str, tokenizer) -> Dataset:
    rows = []
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return Dataset.from_list(rows)


def build_model(settings: dict, switches: dict):
    options = {"dtype": DTYPES[switches["weights"]], "attn_implementation": switches["attention"]}
    if settings["quantize"] == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = AutoModelForCausalLM.from_pretrained(settings["name"], **options)
    for module in model.modules():
        # Or a validation repacks the 4-bit weights into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if (lora := settings["lora"]) == "none":
        return model
    config = LoraConfig(
        r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config, autocast_adapter_dtype=switches["adapters"] == "fp32")


def main() -> None:
    spec, switches = map(json.loads, sys.argv[1:3])
    train, trial_steps = spec["train"], switches.get("trial_steps")
    torch.manual_seed(train["seed"])
    tokenizer = AutoTokenizer.from_pretrained(spec["model"]["name"])
    rows = switches["rows"]
    arguments = SFTConfig(
        output_dir="out",
        num_train_epochs=1,
        max_steps=trial_steps or -1,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=train["batch_size"] // rows,
        train_sampling_strategy="sequential",  # the benchmark writes the rows in stoker's order
        learning_rate=train["lr"],
        lr_scheduler_type=train["schedule"],
        weight_decay=train["weight_decay"],
        max_grad_norm=train["clip"],
        max_length=None if switches["padding_free"] else spec["data"]["max_length"],
        padding_free=switches["padding_free"],
        loss_type=switches["loss"],
        gradient_checkpointing=switches["recompute"],
        torch_compile=switches.get("compile", False),
        bf16=switches["autocast"],
        optim="adamw_torch_fused",
        use_cpu=not torch.cuda.is_available(),
        eval_strategy="no" if trial_steps else "epoch",
        eval_on_start=not trial_steps,
        save_strategy="no" if trial_steps else "epoch",
        report_to="none",
        disable_tqdm=True,
        seed=train["seed"],
    )
    clock = Clock()
    trainer = SFTTrainer(
        build_model(spec["model"], switches),
        arguments,
        train_dataset=tokenised(spec["data"]["train"], tokenizer),
        eval_dataset=(validation := tokenised(spec["data"]["val"], tokenizer)),
        processing_class=tokenizer,
        callbacks=[clock],
    )
    # Trainer reports a mean over batches. The mean over tokens needs each batch's own loss.
    sums, step = [], trainer.prediction_step

    def counted_step(model, inputs, *more, **options):
        tokens = int((inputs["labels"][:, 1:] != -100).sum())
        result = step(model, inputs, *more, **options)
        sums.append((float(result[0]) * tokens, tokens))
        return result

    trainer.prediction_step = counted_step
    trainer.train()
    result = clock.figures()
    if not trial_steps:
        loss, tokens = map(sum, zip(*sums[-len(validation) // rows :], strict=True))
        result |= {"loss": loss / tokens, "tokens": tokens}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
