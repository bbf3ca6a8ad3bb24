"""Runs stoker and TRL's SFTTrainer side by side, each as a whole command, and prints a Markdown table.

Both see the same rows in the same order, validate before and after one epoch, and save the model and the
optimizer. Every stoker run starts with an empty token cache. The model is downloaded beforehand.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from runs import print_table
from side_by_side import HUGE_PAGES, KEPT_HEAP, Peer, Result, run_stoker
from transformers import AutoTokenizer

from stoker.engine.order import SampleOrder

TRL = Peer("trl_sft.py")
MAX_LENGTH, BATCH = 2048, 8
SIZES = {"dolly": (184, 40), "c3": (64, 24)}
METHODS = {
    "LoRA": ["train.lr=2e-4"],
    "QLoRA": ["train.lr=2e-4", "model.quantize=nf4"],
    "full": ["train.lr=5e-5", "model.lora=none"],
}
START = {
    "weights": "bf16",
    "adapters": "bf16",
    "autocast": False,
    "attention": "sdpa",
    "loss": "chunked_nll",
    "rows": 1,
    "padding_free": False,
    "recompute": False,
    "environment": HUGE_PAGES,
}
CHANGES = [
    {"environment": KEPT_HEAP},
    {"autocast": True},
    {"attention": "eager"},
    {"loss": "nll"},
    {"rows": 2, "padding_free": True},
]


def dolly(data: Path) -> list[list[tuple[str, str]]]:
    files = (
        (data / f"chat/{name}.jsonl").read_text(encoding="utf-8").split("\n") for name in ("train", "val")
    )
    return [
        [
            (f"{row['instruction']}\n\n{row['context']}".strip(), row["response"])
            for row in map(json.loads, lines[:-1])
        ]
        for lines in files
    ]


def c3(data: Path) -> list[list[tuple[str, str]]]:
    """A passage, a question and its options; the answer is a letter. No passage is in both parts."""
    files = sorted((data / "chat/c3").glob("*.json"))
    passages = [passage for file in files for passage in json.loads(file.read_text(encoding="utf-8"))]
    random.Random(0).shuffle(passages)
    return [
        [
            (
                "\n".join([*lines, asked["question"], *map("{}. {}".format, "ABCD", asked["choice"])]),
                "ABCD"[asked["choice"].index(asked["answer"])],
            )
            for lines, questions, _ in part
            for asked in questions
        ]
        for part in (passages[30:], passages[:30])
    ]


def write_rows(path: Path, pairs: list[tuple[str, str]]) -> Path:
    rows = (
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_set(name: str, data: Path, model: str, folder: Path) -> list[str]:
    """Only rows that fit: the two would cut others differently."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    train, val = (
        [pair for pair in pairs if len(tokenizer.encode("".join(pair), verbose=False)) < MAX_LENGTH - 64][
            :count
        ]
        for pairs, count in zip({"dolly": dolly, "c3": c3}[name](data), SIZES[name], strict=True)
    )
    order = SampleOrder([(len(train), 1.0)], BATCH, seed=0)
    steps = range(1, order.steps_per_epoch + 1)
    write_rows(folder / "ordered.jsonl", [train[index] for step in steps for index in order.indices(step)])
    return [
        f"data.train={write_rows(folder / 'train.jsonl', train)}",
        f"data.val={write_rows(folder / 'val.jsonl', val)}",
    ]


def run_chat(keys: list[str]) -> tuple[Result, dict]:
    """Also returns the spec for the peer."""
    result, spec = run_stoker("chat", keys)
    spec["data"]["train"] = str(Path(spec["data"]["train"]).with_name("ordered.jsonl"))
    return result, spec


def cell(result: Result, loss: float) -> str:
    return f"{result.seconds:.0f} s, {result.peak_bytes / 1e9:.1f} GB, {loss:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("STOKER_TEST_DATA"), help="holds chat/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sets", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    if args.data is None:
        parser.error("give --data, or set STOKER_TEST_DATA")
    common = [f"model.name={args.model}", f"data.max_length={MAX_LENGTH}", f"train.batch_size={BATCH}"]
    common += ["train.epochs=1", "train.schedule=constant", "train.warmup=0", "run.processes=1"]
    rows, tuned = [], None
    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            keys = common + write_set(name, args.data.resolve(), args.model, Path(folder))
            if tuned is None:
                tuned = TRL.tune(run_chat([*keys, "data.limit=2"])[1], START, CHANGES)
            for method in args.methods:
                own, spec = run_chat(keys + METHODS[method])
                best = own.figures["best"]
                # With all weights in bf16, small updates are rounded away. That is faster, and may be worse.
                for masters in (False, True) if method == "full" else (False,):
                    peer = TRL.run(spec, tuned | {"weights": "fp32", "autocast": True} if masters else tuned)
                    assert peer.figures["tokens"] == best["tokens"]
                    rows.append(
                        [
                            name,
                            method + ", TRL in fp32 with autocast" * masters,
                            cell(peer, peer.figures["loss"]),
                            cell(own, best["loss"]),
                            f"{peer.seconds / own.seconds:.2f}",
                        ]
                    )
    print(f"TRL's switches: {tuned}\n")
    print_table(["data", "method", "TRL: time, memory, loss", "stoker", "speed ratio"], rows)


if __name__ == "__main__":
    main()
