"""A toy language model, and a rule for it to learn from examples."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
END = "<|endoftext|>"


def write_demo(folder: Path) -> tuple[dict[str, Any], list[Any]]:
    numbers = np.random.default_rng(0).permutation(np.arange(100, 1000))
    rows = [
        {
            "instruction": f"Read out {number}.",
            "output": " ".join(NUMBERS[int(digit)] for digit in str(number)),
        }
        for number in numbers
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", rows[100:]), ("val", rows[3:100])):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in part), encoding="utf-8"
        )

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(
        ["### User Assistant", *(text for row in rows for text in row.values())], trainer
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(folder / "model")
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=tokenizer.get_vocab_size(), bos_token_id=None, eos_token_id=0, **sizes)  # type: ignore[arg-type]
    config.save_pretrained(folder / "model")
    keys = {
        "data.train": folder / "train.jsonl",
        "data.val": folder / "val.jsonl",
        "model.name": folder / "model",
        "model.pretrained": False,
        "train.batch_size": 32,
        "train.steps": 400,
        "train.eval_every": 200,
        "train.lr": 3e-3,
    }
    return keys, [row["instruction"] for row in rows[:3]]
