"""A toy Whisper, and recordings of tones for it to name."""

import csv
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GenerationConfig, WhisperConfig, WhisperTokenizer

from stoker.media.audio import RATE

NOTES = {"do": 262, "mi": 330, "so": 392, "ti": 494}
NOTE_SECONDS = 0.2
MARKS = (
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startoflm",
    "startofprev",
    "nospeech",
    "notimestamps",
)


def write_tune(path: Path, notes: list[str], rng: np.random.Generator) -> None:
    times = np.arange(round(NOTE_SECONDS * RATE)) / RATE
    tones = [np.sin(2 * np.pi * NOTES[note] * 4 * times) * np.hanning(len(times)) for note in notes]
    sound = np.concatenate(tones) * rng.uniform(0.2, 0.6) + rng.normal(0, 0.003, len(times) * len(notes))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())


def write_tunes(folder: Path, count: int, seed: int, most_notes: int = 3) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), [("file_name", "transcription")]
    for number in range(count):
        notes = rng.choice(list(NOTES), rng.integers(1, most_notes + 1)).tolist()
        write_tune(folder / f"{number}.wav", notes, rng)
        rows.append((f"{number}.wav", " ".join(notes)))
    with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def write_config(folder: Path, seconds: int = 1, **changes: Any) -> Path:
    """The config and tokenizer of a Whisper that hears this long."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    learner.train_from_iterator([space + note for note in NOTES for space in ("", " ")], trainer)
    learnt = json.loads(learner.to_str())["model"]
    tokenizer = WhisperTokenizer(vocab=learnt["vocab"], merges=list(map(tuple, learnt["merges"])))
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{mark}|>" for mark in MARKS[1:]]})
    ids = {mark: tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for mark in MARKS}
    tokenizer.save_pretrained(folder)

    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    special["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {
        "d_model": 64,
        "vocab_size": len(tokenizer) + 50 * seconds + 1,
        "max_source_positions": 50 * seconds,
        "max_target_positions": 48,
    }
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
    settings: dict[str, Any] = sizes | special | {"begin_suppress_tokens": None} | changes
    WhisperConfig(**settings).save_pretrained(folder)
    GenerationConfig(
        **special,
        max_length=settings["max_target_positions"],
        is_multilingual=True,
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de")},
        task_to_id={task: ids[task] for task in ("transcribe", "translate")},
        suppress_tokens=[ids[mark] for mark in MARKS[1:-1]],
        begin_suppress_tokens=[ids["endoftext"]],
    ).save_pretrained(folder)
    return folder


def write_demo(folder: Path) -> tuple[dict[str, Any], list[Any]]:
    keys = {
        "data.train": write_tunes(folder / "train", 400, seed=0),
        "data.val": write_tunes(folder / "val", 32, seed=1),
        "model.name": write_config(folder / "model"),
        "model.pretrained": False,
        "train.recipe": "plain",
        "train.steps": 500,
        "train.eval_every": 250,
        "train.lr": 2e-3,
    }
    return keys, [folder / "val" / f"{number}.wav" for number in range(3)]
