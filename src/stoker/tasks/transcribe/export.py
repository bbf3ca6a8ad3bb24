"""Writes a tuned Whisper for transformers or CTranslate2, and tries it there."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from stoker.errors import InputError, StokerError, import_extra
from stoker.hardware import choose_device
from stoker.media.audio import FULL_SCALE, RATE
from stoker.nn import assembly
from stoker.nn.blueprint import Blueprint
from stoker.nn.pretrained import quiet
from stoker.tasks.protocol import Export
from stoker.tasks.transcribe import decoding, network
from stoker.tasks.transcribe.metrics import error_rates
from stoker.tasks.transcribe.samples import Speech
from stoker.tasks.transcribe.vocabulary import Vocabulary

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
QUANTIZATIONS = {"f16": "float16", "f32": "float32", "bf16": "bfloat16", "int8": "int8"}
# The mean loss of log-probability, in nats a token, that rounding explains.
TOLERANCE = {"f32": 1e-3, "f16": 0.01, "bf16": 0.03, "int8": 0.15}
COMPARED_CLIPS, COMPARED_TOKENS = 4, 64


class Exporter:
    """The model scores the other runtime's greedy tokens, so a tie that falls the other way does no harm."""

    def __init__(
        self,
        blueprint: Blueprint,
        vocabulary: Vocabulary,
        save_processor: Callable[[Path], None],
        job: Export,
    ) -> None:
        blueprint.require_other_place(job.out)
        self._blueprint, self._vocabulary, self._save_processor, self._job = (
            blueprint,
            vocabulary,
            save_processor,
            job,
        )
        self._limit = min(COMPARED_TOKENS, vocabulary.most_labels // 2 - 4)
        if isinstance(speech := job.samples, Speech):
            indices = np.unique(np.linspace(0, len(speech) - 1, COMPARED_CLIPS).astype(int)).tolist()
            self._clips = [(speech.audio(index), int(speech.index["language"][index])) for index in indices]
        else:
            noise = np.random.default_rng(0).normal(0, 1000, RATE).astype(np.int16)
            self._clips = [
                (
                    noise,
                    vocabulary.language_id(getattr(vocabulary.generation_config, "language", None) or "en"),
                )
            ]

    def run(self, model: Any) -> dict[str, Any]:
        is_plain = self._job.format == "transformers"
        known = DTYPES if is_plain else QUANTIZATIONS
        if (dtype := (self._job.dtype or next(iter(known))).lower().replace("fp", "f")) not in known:
            raise InputError(f"For {self._job.format}, --dtype is one of {', '.join(known)}.")
        assembly.set_precision(model, choose_device("cpu", "fp32"))
        with torch.no_grad(), quiet(), warnings.catch_warnings(action="ignore"):
            tokens, texts = self._transformers(model, dtype) if is_plain else self._ctranslate2(model, dtype)
            return self._compared(
                model, tokens, texts, "a transformers pipeline" if is_plain else "faster-whisper", dtype
            )

    def _write(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        self._blueprint.save_merged(model, folder, dtype)
        self._save_processor(folder)

    def _transformers(self, model: Any, dtype: str) -> tuple[list[list[int]], list[str]]:
        self._write(model, self._job.draft, DTYPES[dtype])
        pipeline: Any = transformers.pipeline(
            "automatic-speech-recognition", str(self._job.draft), device="cpu", dtype=torch.float32
        )
        tokens, texts = [], []
        for samples, language in self._clips:
            waveform, options = (
                samples / np.float32(FULL_SCALE),
                {"max_new_tokens": self._limit, "num_beams": 1},
            )
            if self._vocabulary.is_multilingual and not getattr(
                self._vocabulary.generation_config, "language", None
            ):
                options["language"] = self._vocabulary.code_of(language)  # type: ignore[assignment]
            features = pipeline.feature_extractor(
                waveform, sampling_rate=RATE, return_tensors="pt"
            ).input_features
            generated = pipeline.model.generate(features, return_dict_in_generate=True, **options).sequences[
                0
            ]
            tokens.append(generated[len(self._vocabulary.prefix(language, timed=False)) :].tolist())
            texts.append(pipeline(waveform, generate_kwargs=options)["text"])
        return tokens, texts

    def _ctranslate2(self, model: Any, dtype: str) -> tuple[list[list[int]], list[str]]:
        ctranslate2, faster_whisper = (
            import_extra(name, "transcribe") for name in ("ctranslate2", "faster_whisper")
        )
        folder, vocabulary = self._job.draft, self._vocabulary
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            plain, converted = Path(scratch) / "plain", Path(scratch) / "converted"
            self._write(model, plain, torch.float32)
            # Without the tokenizer, faster-whisper would fetch that of another model.
            converter = ctranslate2.converters.TransformersConverter(
                str(plain), copy_files=["tokenizer.json", "preprocessor_config.json"]
            )
            converter.convert(str(converted), quantization=QUANTIZATIONS[dtype])
            for file in converted.iterdir():
                file.rename(folder / file.name)
        runtime = faster_whisper.WhisperModel(
            str(folder), device="cpu", compute_type="int8" if dtype == "int8" else "float32"
        )
        tokens, texts = [], []
        for samples, language in self._clips:
            features = ctranslate2.StorageView.from_array(self._features(model, samples).contiguous().numpy())
            prefix = vocabulary.prefix(language, timed=False)
            (result,) = runtime.model.generate(features, [prefix], beam_size=1, max_length=2 * self._limit)
            tokens.append(result.sequences_ids[0][: self._limit])
            segments, _ = runtime.transcribe(
                samples / np.float32(FULL_SCALE),
                vocabulary.code_of(language),
                getattr(vocabulary.generation_config, "task", None) or "transcribe",
                beam_size=1,
                temperature=0,
                without_timestamps=True,
                # CTranslate2 stops at half of the length that it is given.
                max_new_tokens=min(2 * self._limit, vocabulary.most_labels - len(prefix)),
                suppress_tokens=vocabulary.generation_config.suppress_tokens,
            )
            texts.append("".join(segment.text for segment in segments))
        return tokens, texts

    def _features(self, model: Any, samples: np.ndarray) -> torch.Tensor:
        window = np.pad(samples, (0, self._vocabulary.window - len(samples)))
        return network.features(model, {"audio": torch.from_numpy(window)[None]})

    def _compared(
        self, model: Any, outputs: list[list[int]], texts: list[str], runtime: str, dtype: str
    ) -> dict[str, Any]:
        vocabulary, gaps, own_texts = self._vocabulary, [], []
        for (samples, language), tokens in zip(self._clips, outputs, strict=True):
            heard, prefix = (
                network.encode(model, self._features(model, samples)),
                vocabulary.prefix(language, timed=False),
            )
            tokens = tokens or [vocabulary.end]
            states = network.decode(model, torch.tensor([prefix + tokens[:-1]]), heard)[0, len(prefix) - 1 :]
            for number, (logits, token) in enumerate(
                zip(network.head(model).logits(states), tokens, strict=True)
            ):
                gaps.append(
                    float(
                        decoding.allowed(logits[None].clone(), vocabulary, number == 0).max() - logits[token]
                    )
                )
            (own,) = decoding.greedy(model, heard, torch.tensor([prefix]), vocabulary, self._limit)
            own_texts.append(vocabulary.decode(own))
        if not (nats := float(np.mean(np.abs(gaps)))) <= TOLERANCE[dtype]:
            raise StokerError(
                f"In {runtime}, the export is {nats:.3g} nats a token off. Nothing was written."
            )
        same = sum(gap == 0 for gap in gaps)
        # faster-whisper pads a clip's features, not its sound, so its transcripts may differ a little.
        cer = error_rates(own_texts, texts, texts)["cer"]
        verdict = f"{same} of {len(gaps)} greedy tokens are the model's own, "
        verdict += f"and its transcripts differ in {cer:.1%} of their characters"
        return {
            "runtime": runtime,
            "verdict": verdict,
            "dtype": dtype,
            "same_tokens": same / len(gaps),
            "cer": cer,
        }
