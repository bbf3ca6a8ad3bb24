"""Writes an adapter, a merged model or a GGUF file, and holds each to the model's own outputs."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.errors import InputError, StokerError, import_extra
from stoker.hardware import choose_device
from stoker.nn import assembly
from stoker.nn.blueprint import Blueprint
from stoker.nn.pretrained import quiet
from stoker.tasks.chat import gguf_file, llama_cpp, ollama
from stoker.tasks.chat.fast import is_fast
from stoker.tasks.chat.labels import Example
from stoker.tasks.chat.packing import lay_out
from stoker.tasks.chat.paths import path_for
from stoker.tasks.chat.samples import ChatSamples
from stoker.tasks.chat.spec import ChatSpec
from stoker.tasks.chat.template import Template
from stoker.tasks.protocol import Earlier, Export

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
COMPARED_SAMPLES, COMPARED_TOKENS = 6, 32
MOST_WEIGHTS_IN_FP32 = 2e9  # a larger model is compared in bf16, to fit in memory
# The mean loss of log-probability, in nats a token, that rounding explains.
TOLERANCE = {"f32": 1e-3, "f16": 0.01, "bf16": 0.03, "q8_0": 0.05}
K_QUANT_TOLERANCE = 1.0


class Exporter:
    """Compares on the CPU, where both models have room."""

    def __init__(
        self, spec: ChatSpec, blueprint: Blueprint, template: Template, earlier: Earlier, job: Export
    ) -> None:
        assert earlier.model
        self._spec, self._blueprint, self._template, self._job = spec, blueprint, template, job
        self._saved, self._base_dtype = earlier.model, earlier.digests.get("dtype")
        blueprint.require_other_place(job.out)
        is_small = sum(weight.numel() for weight in blueprint.empty.parameters()) <= MOST_WEIGHTS_IN_FP32
        self._device = choose_device("cpu", "fp32" if is_small else "bf16")
        if isinstance(job.samples, ChatSamples):
            pairs = job.samples.openings(COMPARED_SAMPLES)
        else:
            noise = np.random.default_rng(0).integers(len(template.tokenizer), size=(COMPARED_SAMPLES, 2, 3))
            pairs = [(prompt, answer) for prompt, answer in noise.astype(np.int32)]
        self._pairs = [(prompt, answer[:COMPARED_TOKENS]) for prompt, answer in pairs]

    def run(self, model: Any) -> dict[str, Any]:
        dtype = (self._job.dtype or "").lower().replace("fp", "f")
        with torch.no_grad():
            return {"adapter": self._adapter, "merged": self._merged, "gguf": self._gguf}[self._job.format](
                model.eval(), dtype
            )

    def _adapter(self, model: Any, dtype: str) -> dict[str, Any]:
        if not self._blueprint.adapter:
            raise InputError("This run trained all weights, so it has no adapter. Use --format merged.")
        if dtype:
            raise InputError("An adapter is written in fp32. Leave out --dtype.")
        peft, folder = import_extra("peft", "chat"), self._job.draft
        for file in self._saved.iterdir():
            if file.name != "metrics.json" and file.is_file() and not file.is_symlink():
                shutil.copyfile(file, folder / file.name)
        self._blueprint.name_base_in(folder)
        base = self._blueprint.original(self._device.dtype)
        assembly.flatten_into(base, model, merged=False)
        with quiet(), warnings.catch_warnings(action="ignore"):
            loaded = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
        result = self._compared(model, loaded, "PEFT", "f32")
        if self._blueprint.vocabulary_size > self._blueprint.base.text.vocab_size:
            result["verdict"] += (
                ". It has new tokens: load it with AutoPeftModelForCausalLM, which makes room"
            )
        return result

    def _merged(self, model: Any, dtype: str) -> dict[str, Any]:
        own = next((name for name, kind in DTYPES.items() if str(kind) == self._base_dtype), "f32")
        if (dtype := dtype or own) not in DTYPES:
            raise InputError(f"A merged model's --dtype is one of {', '.join(DTYPES)}, not {dtype}.")
        self._blueprint.save_merged(model, self._job.draft, DTYPES[dtype])
        self._template.save(self._job.draft)
        loaded = self._blueprint.open(self._job.draft).load(self._device.dtype)
        return self._compared(model, loaded, "transformers", dtype)

    def _gguf(self, model: Any, dtype: str) -> dict[str, Any]:
        file, dtype = self._job.draft, dtype or "f16"
        if dtype not in (*gguf_file.TYPES, *llama_cpp.K_QUANTS):
            raise InputError(
                f"A GGUF's --dtype is one of {', '.join([*gguf_file.TYPES, *llama_cpp.K_QUANTS])}."
            )
        modelfile = ollama.modelfile(file.name, self._template, self._spec.data.max_length or 0)
        if dtype in gguf_file.TYPES:
            gguf_file.write(file, model, self._blueprint.empty, self._template, dtype)
        else:
            quantize, wide = llama_cpp.quantizer(dtype), file.with_name(f"wide-{file.name}")
            gguf_file.write(wide, model, self._blueprint.empty, self._template, "f16")
            quantize(wide, file)
            wide.unlink()
        file.with_suffix(".Modelfile").write_text(modelfile, encoding="utf-8")
        if llama_cpp.is_installed():
            return self._compared_in_llama_cpp(model, file, dtype)
        gguf_file.require_readable(file, self._blueprint.empty)
        verdict = "not compared: llama-server is not installed, so only the file's layout was checked"
        return {"runtime": "llama.cpp", "verdict": verdict, "dtype": dtype, "compared_on": "no samples"}

    def _own_log_odds(self, model: Any, pairs: list[tuple[np.ndarray, np.ndarray]]) -> Tensor:
        """Of each answer's tokens, with all examples in one batch where the model packs them."""
        assembly.set_precision(model, self._device)
        examples = [
            Example(np.concatenate([prompt, answer]), np.arange(len(prompt) + len(answer)) >= len(prompt))
            for prompt, answer in pairs
        ]
        tensors, facts = lay_out(examples, is_fast(model.config))
        with self._device.autocast():
            return torch.cat(list(path_for(model).logits(tensors | facts))).float().log_softmax(-1)

    def _compared(self, model: Any, loaded: Any, runtime: str, dtype: str) -> dict[str, Any]:
        expected, parts = self._own_log_odds(model, self._pairs), []
        for prompt, answer in self._pairs:
            tokens = torch.from_numpy(np.concatenate([prompt, answer[:-1]]).astype(np.int64))
            parts.append(loaded(input_ids=tokens[None], use_cache=False).logits[0, len(prompt) - 1 :])
        actual = torch.cat(parts).float().log_softmax(-1)
        divergence = max(
            0.0, float((expected.exp() * (expected - actual)).nan_to_num(torch.inf).sum(-1).mean())
        )
        self._require_close(divergence, runtime, dtype)
        same = int((expected.argmax(-1) == actual.argmax(-1)).sum())
        verdict = (
            f"the same likeliest token at {same} of {len(actual)} positions, "
            f"and {divergence:.1e} nats from the model"
        )
        return {
            "runtime": runtime,
            "verdict": verdict,
            "dtype": dtype,
            "divergence": divergence,
            "same_tokens": same / len(actual),
        }

    def _compared_in_llama_cpp(self, model: Any, file: Path, dtype: str) -> dict[str, Any]:
        """The model scores its greedy answers, so a tie that falls the other way does no harm."""
        prompts, template = [prompt for prompt, _ in self._pairs], self._template
        with llama_cpp.Server(file, max(map(len, prompts)) + COMPARED_TOKENS + 1) as server:
            answers = [server.answer(prompt.tolist(), COMPARED_TOKENS) for prompt in prompts]
            texts = [template.decode(prompt) for prompt in prompts if self._job.samples]
            unlike = sum(server.tokenize(text) != template.encode([text])[0] for text in texts)
        prompts = [prompt for prompt, answer in zip(prompts, answers, strict=True) if answer]
        if not (answers := list(filter(None, answers))):
            raise StokerError(
                "In llama.cpp, the model answers with bytes that are no text. Nothing was written."
            )
        if unlike > len(texts) / 2:
            raise StokerError(
                "llama.cpp splits text into other tokens than the model's tokenizer. Nothing was written."
            )
        if any(set(answer[:-1]) & set(template.stop_ids[:1]) for answer in answers):
            raise StokerError(f"llama.cpp does not stop on {template.stops[0]}. Nothing was written.")
        log_odds = self._own_log_odds(
            model, [(one, np.array(other, np.int32)) for one, other in zip(prompts, answers, strict=True)]
        )
        chosen = torch.tensor([token for answer in answers for token in answer])
        gaps = log_odds.amax(-1) - log_odds.gather(1, chosen[:, None])[:, 0]
        self._require_close(float(gaps.mean()), "llama.cpp", dtype)
        same, stopped = int((gaps == 0).sum()), sum(answer[-1] in template.stop_ids for answer in answers)
        verdict = (
            f"{same} of {len(gaps)} greedy tokens are the model's own, "
            f"and {stopped} of {len(answers)} answers stop within {COMPARED_TOKENS} tokens"
        ) + f"; {unlike} of the prompts are tokenised differently" * bool(unlike)
        return {
            "runtime": "llama.cpp",
            "verdict": verdict,
            "dtype": dtype,
            "same_tokens": same / len(gaps),
            "stopped": stopped,
        }

    def _require_close(self, nats: float, runtime: str, dtype: str) -> None:
        rounding = TOLERANCE["bf16"] if self._device.precision == "bf16" else 0
        if not nats <= TOLERANCE.get(dtype, K_QUANT_TOLERANCE) + rounding:
            hint = " Try a wider --dtype." if dtype != "f32" else ""
            raise StokerError(
                f"In {runtime}, the export is {nats:.3g} nats a token off. Nothing was written.{hint}"
            )
