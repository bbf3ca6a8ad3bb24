"""The plain path: any causal model through its own forward pass, on padded rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig

from stoker.tasks.chat.sampling import Answers

ROWS_AT_A_TIME = 256


class PlainPath:
    def __init__(self, model: Any) -> None:
        self._model = model

    def loss(self, batch: dict[str, Any]) -> Tensor:
        return cross_entropy(self._logits(batch).float(), batch["targets"], reduction="sum")

    def logits(self, batch: dict[str, Any]) -> Iterator[Tensor]:
        yield from self._logits(batch).split(ROWS_AT_A_TIME)

    def generate(self, prompts: Sequence[np.ndarray], answers: Answers) -> None:
        """A model with a state across positions may notice padding, so only equal lengths share a batch."""
        for length in dict.fromkeys(map(len, prompts)):
            rows = [row for row, prompt in enumerate(prompts) if len(prompt) == length]
            answers.rounds = 0
            self._generate(np.stack([prompts[row] for row in rows]), rows, answers)

    def _generate(self, prompts: np.ndarray, rows: list[int], answers: Answers) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, answers.choose(rows, logits)[:, None], 0)

        def is_over(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(tokens),), not answers.going(rows), device=tokens.device)

        model = self._model
        tokens = torch.from_numpy(prompts.astype(np.int64)).to(model.get_input_embeddings().weight.device)
        # Or the model's own stop tokens and penalties would apply.
        own, model.generation_config = model.generation_config, GenerationConfig(pad_token_id=0)
        try:
            model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=max(answers.limits[row] for row in rows),
                logits_processor=[choose],
                stopping_criteria=[is_over],
                synced_gpus=False,
            )
        finally:
            model.generation_config = own

    def _logits(self, batch: dict[str, Any]) -> Tensor:
        """The head sees only the positions that have a label. What the model does after it still applies."""
        picks, is_picked = batch["picks"], False

        def pick(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal is_picked
            is_picked = inputs[0].shape[:-1] == batch["tokens"].shape
            return (
                (inputs[0].flatten(0, 1).index_select(0, picks)[None], *inputs[1:]) if is_picked else inputs
            )

        with self._model.get_output_embeddings().register_forward_pre_hook(pick):
            logits = self._model(
                input_ids=batch["tokens"], attention_mask=batch["mask"], use_cache=False
            ).logits
        return logits[0] if is_picked else logits.flatten(0, 1).index_select(0, picks)
