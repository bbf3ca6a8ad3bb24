"""QLoRA at the shape of a real run, beside TRL: LLaMA-7B with 79,458 tokens, rank 128, 1,400-token prompts.

The weights are random, so no network is needed. Each answer is one letter. The second row holds stoker to a
12 GB card. Without a GPU, --layers 1 --width 128 tries the script out.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from chat import START, TRL, run_chat, write_rows
from runs import print_table
from side_by_side import TRIAL_STEPS
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import stoker

VOCABULARY, TOKENS, SMALL_CARD_GB = 79_458, 1400, 12
TEMPLATE = "<s> {% for message in messages %}{{ message.content }} </s> {% endfor %}"
CHANGES = [{"rows": 2}, {"rows": 4}, {"loss": "nll"}, {"compile": True}]


def write_model(folder: Path, layers: int, width: int) -> None:
    words = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(VOCABULARY - 3))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **marks).save_pretrained(
        folder
    )
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": width // 128}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--peer-switches", type=json.loads, help="JSON, in place of the search for the best")
    args = parser.parse_args()
    rng, steps = random.Random(0), 2 * TRIAL_STEPS
    pairs = [
        (" ".join(f"w{rng.randrange(VOCABULARY - 3)}" for _ in range(TOKENS - 4)), f"w{rng.randrange(4)}")
        for _ in range(steps * args.batch)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", args.layers, args.width)
        keys = [
            f"model.name={folder / 'model'}",
            f"data.train={write_rows(folder / 'ordered.jsonl', pairs)}",
            f"data.val={write_rows(folder / 'val.jsonl', pairs[:4])}",
            f"data.max_length={TOKENS}",
            f"train.batch_size={args.batch}",
            *("train.epochs=1", "model.quantize=nf4", "model.lora.rank=128", "model.lora.alpha=64"),
        ]
        own, spec = run_chat([*keys, "run.processes=1"])
        small, _ = run_chat([*keys, "run.processes=1", f"run.memory_gb={SMALL_CARD_GB}"])
        start = START | {"autocast": True, "environment": {}}
        switches = start | args.peer_switches if args.peer_switches else TRL.tune(spec, start, CHANGES)
        peer = TRL.run(spec, switches)
        plan = stoker.check("chat", keys, gpus=1, gpu_memory=SMALL_CARD_GB)["plan"]

    peer_rate = args.batch * TOKENS / peer.figures["step_seconds"]
    memory = peer.figures.get("gpu_bytes", peer.peak_bytes)
    rows = [["TRL", switches, f"{peer.seconds:.0f}", f"{peer_rate:,.0f}", "1.00", f"{memory / 1e9:.1f}"]]
    for label, result in (("stoker", own), (f"stoker in {SMALL_CARD_GB} GB", small)):
        rate, peak = result.figures["samples_per_second"] * TOKENS, result.figures["peak_memory_bytes"]
        figures = [f"{result.seconds:.0f}", f"{rate:,.0f}", f"{rate / peer_rate:.2f}", f"{peak / 1e9:.1f}"]
        rows.append([label, result.figures["layout"], *figures])
    print_table(["", "settings", "seconds", "tokens a second", "ratio", "peak GB"], rows)
    print(
        f"\nThe plan for a {SMALL_CARD_GB} GB card: {plan['layout']}, in {plan['memory_bytes'] / 1e9:.1f} GB."
    )


if __name__ == "__main__":
    main()
