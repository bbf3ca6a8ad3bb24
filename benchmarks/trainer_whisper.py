"""The peer of the transcribe benchmark: transformers' Seq2SeqTrainer on a stoker spec, with switches as JSON.

The spec's data are JSON lists of [path, transcript]. Features are computed once, and kept in memory.
"""

import json
import sys
from pathlib import Path

import av
import jiwer
import numpy as np
import torch
from clock import Clock
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)
from transformers.models.whisper.english_normalizer import BasicTextNormalizer


def prepared(listing: str, processor, count: int | None = None) -> list[dict]:
    rows = []
    for path, text in json.loads(Path(listing).read_text())[:count]:
        resampler = av.AudioResampler("flt", "mono", 16000)
        with av.open(path) as file:
            frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
        sound = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features[0]
        rows.append(
            {"input_features": features, "labels": torch.tensor(processor.tokenizer(text).input_ids[1:])}
        )
    return rows


def collate(rows: list[dict]) -> dict:
    labels = torch.nn.utils.rnn.pad_sequence([row["labels"] for row in rows], True, -100)
    return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}


def main() -> None:
    spec, switches = map(json.loads, sys.argv[1:3])
    train, name, trial_steps = spec["train"], spec["model"]["name"], switches.get("trial_steps")
    language = spec["data"]["language"]
    processor = WhisperProcessor.from_pretrained(name, language=language, task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained(
        name, attn_implementation=switches["attention"], dtype=torch.float32
    )
    model.model.encoder.embed_positions.requires_grad_(False)
    model.generation_config.update(
        language=language, task="transcribe", forced_decoder_ids=None, allow_custom_entries=True
    )
    assert model.generation_config.language == language
    normalizer = BasicTextNormalizer()

    def rates(prediction) -> dict:
        wanted, heard = (
            [
                normalizer(text).strip()
                for text in processor.batch_decode(
                    np.where(ids < 0, model.config.pad_token_id, ids), skip_special_tokens=True
                )
            ]
            for ids in (prediction.label_ids, prediction.predictions)
        )
        return {"wer": jiwer.wer(wanted, heard), "cer": jiwer.cer(wanted, heard)}

    arguments = Seq2SeqTrainingArguments(
        output_dir="out",
        num_train_epochs=train["epochs"],
        max_steps=trial_steps or -1,
        per_device_train_batch_size=switches["rows"],
        per_device_eval_batch_size=8,
        gradient_accumulation_steps=train["batch_size"] // switches["rows"],
        learning_rate=train["lr"],
        lr_scheduler_type=train["schedule"],
        warmup_steps=train["warmup"],
        bf16=True,
        optim="adamw_torch_fused",
        gradient_checkpointing=switches.get("recompute", False),
        torch_compile=switches.get("compile", False),
        use_cpu=not torch.cuda.is_available(),
        predict_with_generate=True,
        generation_max_length=228,
        save_strategy="no" if trial_steps else "steps",
        save_steps=10**9,  # it then saves at the end
        report_to="none",
        disable_tqdm=True,
        seed=train["seed"],
    )
    clock = Clock()
    trainer = Seq2SeqTrainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=prepared(
            spec["data"]["train"], processor, trial_steps and trial_steps * train["batch_size"]
        ),
        eval_dataset=None if trial_steps else prepared(spec["data"]["val"], processor),
        compute_metrics=rates,
        callbacks=[clock],
    )
    if not trial_steps:
        trainer.evaluate()
    trainer.train()
    scores = {} if trial_steps else trainer.evaluate()
    print(json.dumps(clock.figures() | {name.removeprefix("eval_"): value for name, value in scores.items()}))


if __name__ == "__main__":
    main()
