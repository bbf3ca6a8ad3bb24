"""Fine-tuning of Whisper on recordings and their transcripts."""

import copy
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from stoker.errors import InputError, import_extra
from stoker.hardware import Device
from stoker.media.audio import RATE
from stoker.nn import assembly
from stoker.nn.pretrained import load_tokenizer, saved_generation_config
from stoker.tasks.protocol import Data, Export, Metrics, Predictor, Task
from stoker.tasks.transcribe import decoding, defaults, demo, metrics, network
from stoker.tasks.transcribe.blueprint import WhisperBlueprint, blocks
from stoker.tasks.transcribe.predictor import Transcriber
from stoker.tasks.transcribe.samples import Clips, Speech
from stoker.tasks.transcribe.spec import TranscribeSpec
from stoker.tasks.transcribe.splits import OPEN_LANGUAGE, SplitReader, commonest_language
from stoker.tasks.transcribe.vocabulary import UNSPACED, Vocabulary

DETECTION_CLIPS = 3
USUAL_ROWS = 8
USUAL_TOKEN_LIMIT = 224  # what Whisper's own decoder writes for a window


class Transcribe(Task):
    spec: TranscribeSpec
    lower_is_better = ("wer", "cer", "wer_raw", "cer_raw", "loss")
    scores_untuned = True
    write_demo = staticmethod(demo.write_demo)

    @cached_property
    def _blueprint(self) -> WhisperBlueprint:
        blueprint = WhisperBlueprint(
            self.spec, self.earlier.model, self.earlier.digests.get("revision") or None
        )
        blueprint.freezes_encoder = self.spec.model.freeze_encoder
        return blueprint

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        base, saved = self._blueprint.base, self.earlier.model
        tokenizer = load_tokenizer(
            str(saved or base.name), None if saved else base.revision, self.spec.run.trust
        )
        generation_config = saved_generation_config(saved) if saved else copy.deepcopy(base.generation_config)
        return Vocabulary(tokenizer, base.config, generation_config, self.spec.data.translate)

    def prepare(self) -> Data:
        spec, blueprint = self.spec, self._blueprint
        blueprint.fill_defaults()
        defaults.fill_recipe(spec)
        self.revision = blueprint.base.revision
        _ = blueprint.empty, blueprint.adapter  # refuses unknown targets before the data is read
        reader = SplitReader(spec, self._vocabulary, self.earlier.digests)
        train, scored = self._read(reader, ("train", "val", "test"))
        assert train
        data = reader.data
        data.splits = {
            "train": Speech(train, self._vocabulary, spec.train, [one.weight for one in spec.data.train])
        } | data.splits
        if len(train.index):
            reader.review(train, scored)
            self._settle_generation(train)
        data.digests |= {"revision": self.revision or "", "dtype": str(blueprint.base.dtype)}
        size = round(sum(count * weight for count, weight in data.splits["train"].sources()))
        defaults.fill_optimization(spec, blueprint.base.config.d_model, size)
        return data

    def read_validation(self) -> Data:
        reader = SplitReader(self.spec, self._vocabulary, self.earlier.digests)
        self._read(reader, ("train",) if self.spec.data.val is None else ("val",))
        return reader.data

    def build_model(self, initial_weights: bool) -> nn.Module:
        return self._blueprint.build(initial_weights)

    def layers(self, model: Any) -> list[list[str]]:
        encoder, decoder = model.model.encoder, model.model.decoder
        return assembly.layers_by_depth(
            model, [encoder.conv1, encoder.conv2, *encoder.layers, *decoder.layers]
        )

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return blocks(model)

    def count_parameters(self, model: nn.Module) -> dict[str, int]:
        return assembly.count_parameters(model)

    def tune(self, model: nn.Module, device: Device) -> None:
        # These are added to the states in fp32, in use as in training.
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        assembly.set_precision(model, device, exact=tables)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"tokens": self._loss(model, network.hear(model, batch), batch)}

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        vocabulary, heard = self._vocabulary, network.hear(model, batch)
        prefixes = batch["inputs"][:, : len(vocabulary.prefix(0, timed=False))]
        decoded = decoding.greedy(model, heard, prefixes, vocabulary, self._token_limit, together=True)
        return {
            "loss": self._loss(model, heard, batch).item(),
            "tokens": len(batch["targets"]),
            "references": batch["references"],
            "outputs": list(map(vocabulary.decode, decoded)),
            "names": batch["names"],
        }

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        rates = metrics.error_rates(
            totals["references"], totals["outputs"], totals["names"], self._normalizer
        )
        return {"wer": rates["wer"], "cer": rates["cer"], "loss": totals["loss"] / totals["tokens"]} | rates

    def saved_names(self, model: nn.Module) -> list[str]:
        return assembly.saved_names(model)

    def save_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._blueprint.save(weights, folder, self._vocabulary.generation_config)
        self.save_processor(folder)

    def save_processor(self, folder: Path) -> None:
        """In the files that transformers and the converters each look for."""
        tokenizer, bands = self._vocabulary.tokenizer, self._blueprint.base.config.num_mel_bins
        tokenizer.save_pretrained(folder)
        WhisperFeatureExtractor(bands, chunk_length=self._vocabulary.window // RATE).save_pretrained(folder)
        if spellings := getattr(tokenizer, "english_spelling_normalizer", None):
            (folder / "normalizer.json").write_text(json.dumps(spellings), encoding="utf-8")

    def load_model(self, folder: Path) -> nn.Module:
        return self._blueprint.load(folder).requires_grad_(False)

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        language = self.spec.data.language or getattr(self._vocabulary.generation_config, "language", None)
        rows = USUAL_ROWS if self.spec.run.micro_batch == "auto" else batch_size
        return Transcriber(model.eval(), self._vocabulary, language, device, rows)

    def export(self, model: nn.Module, job: Export) -> dict[str, Any]:
        exporter = import_extra("stoker.tasks.transcribe.export", "transcribe").Exporter
        return exporter(self._blueprint, self._vocabulary, self.save_processor, job).run(model.eval())

    def _loss(self, model: nn.Module, heard: Tensor, batch: dict[str, Any]) -> Tensor:
        states = network.labelled_states(model, heard, batch)
        with torch.autocast(states.device.type, enabled=False):
            return network.head(model).loss(states, batch["targets"])

    @cached_property
    def _normalizer(self) -> Callable[[str], str]:
        if self.spec.data.normalizer == "basic":
            return metrics.normalize
        return EnglishTextNormalizer(
            getattr(self._vocabulary.tokenizer, "english_spelling_normalizer", None) or {}
        )

    def _read(self, reader: SplitReader, roles: tuple[str, ...]) -> tuple[Clips | None, dict[str, Clips]]:
        spec, data = self.spec, reader.data
        scored = {role: reader.read(role) for role in roles if getattr(spec.data, role)}
        self._fill_languages(list(scored.values()), data)
        train = scored.pop("train", None)
        if train and len(train.index) and spec.data.val is None:
            train, held = reader.hold_out(train)
            scored = {"val": held} | scored
        longest = max((int(clips.index["tokens"].max(initial=0)) for clips in scored.values()), default=0)
        self._token_limit = max(USUAL_TOKEN_LIMIT, longest * 5 // 4)
        data.splits = {role: Speech(clips, self._vocabulary, spec.train) for role, clips in scored.items()}
        return train, scored

    def _fill_languages(self, splits: list[Clips], data: Data) -> None:
        """Clips that name none take the one that most training clips name, or else the one that is heard."""
        vocabulary = self._vocabulary
        if not any((clips.index["language"] == OPEN_LANGUAGE).any() for clips in splits):
            return
        if code := self.earlier.digests.get("language") or self._usual_language():
            language = vocabulary.language_id(vocabulary.language_code(code))
        elif (language := commonest_language(splits[0])) is None:  # type: ignore[assignment]
            language = self._detect_language(next(clips for clips in splits if len(clips.index)))
            data.notes.append(
                f"Taking the language to be {vocabulary.code_of(language)}. If it is not, set data.language."
            )
        data.digests["language"] = vocabulary.code_of(language)
        for clips in splits:
            clips.index["language"][clips.index["language"] == OPEN_LANGUAGE] = language

    def _usual_language(self) -> str | None:
        if not self.spec.model.pretrained:
            return "en"
        return getattr(self._vocabulary.generation_config, "language", None) if self.earlier.model else None

    def _detect_language(self, clips: Clips) -> int:
        vocabulary, speech = self._vocabulary, Speech(clips, self._vocabulary, self.spec.train)
        model, odds = self._blueprint.build(initial_weights=True).float().eval(), torch.zeros(())
        for index in speech.largest(min(DETECTION_CLIPS, len(speech))):
            sound = speech.audio(index)
            window = np.pad(sound, (0, vocabulary.window - len(sound)))[None]
            with torch.no_grad():
                heard = network.hear(model, {"audio": torch.from_numpy(window)})
                odds = odds + decoding.detect_languages(model, heard, vocabulary)[0]
        return list(vocabulary.languages.values())[int(odds.argmax())]

    def _settle_generation(self, train: Clips) -> None:
        """So that every runtime begins its output as training did, and may write all that training taught."""
        vocabulary, spec = self._vocabulary, self.spec
        config, languages = vocabulary.generation_config, np.unique(train.index["language"]).tolist()
        code = vocabulary.code_of(commonest_language(train) or 0)
        if code in UNSPACED and not spec.data.translate and "metric" not in spec.train.model_fields_set:
            spec.train.metric = "cer"
        if not hasattr(config, "no_timestamps_token_id"):
            raise InputError(
                f"{spec.model.name} has no generation_config.json for Whisper. Copy its base model's."
            )
        config.forced_decoder_ids, config._from_model_config = None, False
        if vocabulary.is_multilingual:
            config.language = code if len(languages) == 1 else None
            config.task = "translate" if spec.data.translate else "transcribe"
        texts = [space + text for text in set(train.texts) for space in ("", " ")]
        taught = {token for tokens in vocabulary.encode(texts) for token in tokens}
        config.suppress_tokens = [token for token in config.suppress_tokens or [] if token not in taught]
