"""Fine-tuning of a causal language model on conversations."""

from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from stoker.errors import import_extra
from stoker.hardware import Device
from stoker.nn import assembly
from stoker.tasks.chat import defaults, demo, metrics, vocabulary
from stoker.tasks.chat.blueprint import ChatBlueprint, text_blocks
from stoker.tasks.chat.fast import is_fast
from stoker.tasks.chat.paths import path_for
from stoker.tasks.chat.predictor import ChatPredictor
from stoker.tasks.chat.samples import ChatSamples
from stoker.tasks.chat.sampling import Answers
from stoker.tasks.chat.spec import ChatSpec
from stoker.tasks.chat.splits import SplitReader, first_rows, open_records
from stoker.tasks.chat.template import Template
from stoker.tasks.protocol import Data, Export, Metrics, Predictor, Task

MOST_SHOWN_TOKENS, SPARE_SHOWN_TOKENS = 40, 8


class Chat(Task):
    spec: ChatSpec
    lower_is_better = ("loss", "perplexity")
    scores_untuned = True
    write_demo = staticmethod(demo.write_demo)

    @cached_property
    def _blueprint(self) -> ChatBlueprint:
        return ChatBlueprint(self.spec, self.earlier.model, self.earlier.digests.get("revision") or None)

    @cached_property
    def _day(self) -> str:
        """Some templates tell the date. A run keeps its first day, or its tokens would change overnight."""
        return self.earlier.digests.get("day") or date.today().isoformat()

    @cached_property
    def _template(self) -> Template:
        assert self.earlier.model
        template = vocabulary.saved_template(self.spec, self.earlier.model, datetime.fromisoformat(self._day))
        self._blueprint.vocabulary_size = len(template.tokenizer)
        return template

    def prepare(self) -> Data:
        spec, blueprint = self.spec, self._blueprint
        sources = [open_records(source, "train", spec.data) for source in spec.data.train]
        blueprint.fill_defaults()
        if self.earlier.model:
            vocabulary.require_same_template(spec, self._template)
        else:
            today = datetime.fromisoformat(self._day)
            self._template = vocabulary.first_template(
                spec, blueprint, lambda: first_rows(sources, spec.data), today
            )
            blueprint.vocabulary_size = len(self._template.tokenizer)
        self.revision = blueprint.base.revision
        self._generation_config = vocabulary.generation_config(
            blueprint.base.generation_config, self._template
        )
        _ = blueprint.empty, blueprint.adapter  # refuses unknown targets before the data is read

        reader = self._reader()
        train = reader.read_training(sources)
        reader.read_scored("val")
        reader.read_scored("test")
        reader.review(train)
        reader.tell_what_changed()
        data = reader.data
        data.splits = {"train": train} | data.splits
        if isinstance(val := data.splits.get("val"), ChatSamples) and (chance := val.chance_loss()):
            data.findings["chance_loss"] = chance
        data.digests = {"day": self._day, "revision": self.revision or "", "dtype": str(blueprint.base.dtype)}
        data.notes.insert(0, self._described())
        width = blueprint.empty.get_input_embeddings().weight.shape[1]
        defaults.fill_optimization(spec, width, round(sum(size * weight for size, weight in train.sources())))
        if len(train):
            train.expect_batches_of(spec.train.batch_size or 1)
        return data

    def read_validation(self) -> Data:
        reader = self._reader()
        if self.spec.data.val is None:
            reader.read_training(
                [open_records(source, "train", self.spec.data) for source in self.spec.data.train]
            )
        reader.read_scored("val")
        reader.tell_what_changed()
        return reader.data

    def build_model(self, initial_weights: bool) -> nn.Module:
        return self._blueprint.build(initial_weights)

    def layers(self, model: nn.Module) -> list[list[str]]:
        return assembly.layers_by_depth(model, [model.get_input_embeddings(), *self.blocks(model)])  # type: ignore[operator]

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return text_blocks(model)

    def count_parameters(self, model: nn.Module) -> dict[str, int]:
        return assembly.count_parameters(model)

    def tune(self, model: nn.Module, device: Device) -> None:
        assembly.set_precision(model, device)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"tokens": path_for(model).loss(batch)}

    def measure(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        return metrics.measure(path_for(model).logits(batch), batch)

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        return metrics.metrics(totals, self.spec.train.metric == "exact_match")

    def illustrate(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, str]]:
        template, (prompts, expected) = self._template, zip(*batch["pairs"], strict=True)
        limit = min(MOST_SHOWN_TOKENS, max(map(len, expected)) + SPARE_SHOWN_TOKENS)
        context = self._blueprint.base.context
        limits = [min(limit, context - len(prompt)) if context else limit for prompt in prompts]
        answers = Answers(limits, template.stop_ids, in_step=dist.is_initialized())
        path_for(model).generate(prompts, answers)
        return [
            {
                "input": template.question(prompt),
                "expected": template.decode([token for token in answer if token not in template.stop_ids]),
                "output": template.decode(tokens),
            }
            for prompt, answer, tokens in zip(prompts, expected, answers.tokens, strict=True)
        ]

    def saved_names(self, model: nn.Module) -> list[str]:
        return assembly.saved_names(model)

    def save_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._blueprint.save(weights, folder, self._generation_config)
        self._template.save(folder)

    def load_model(self, folder: Path) -> nn.Module:
        _ = self._template  # settles the vocabulary's size
        return self._blueprint.load(folder).requires_grad_(False)

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        template = self._template.for_today()
        return ChatPredictor(model.eval(), template, self.spec, self._blueprint.base.context, device)

    def export(self, model: nn.Module, job: Export) -> dict[str, Any]:
        exporter = import_extra("stoker.tasks.chat.export", "chat").Exporter
        return exporter(self.spec, self._blueprint, self._template, self.earlier, job).run(model)

    def _reader(self) -> SplitReader:
        base = self._blueprint.base
        defaults.fill_length(self.spec, base.context)
        return SplitReader(self.spec, self._template, is_fast(base.config), self._day)

    def _described(self) -> str:
        settings = self.spec.model
        method = f"LoRA of rank {settings.lora.rank}" if settings.lora else "all weights"
        parts = [method + " on 4-bit weights" * (settings.quantize == "nf4")]
        if settings.lora and settings.train_tokens:
            parts.append(
                f"the rows of {', '.join(settings.train_tokens[:8])}"
                + ", ..." * (len(settings.train_tokens) > 8)
            )
        path = "fast" if is_fast(self._blueprint.base.config) else "plain"
        return (
            f"Tuning {' and '.join(parts)}, on the {path} path, with data.template={self.spec.data.template}."
        )
