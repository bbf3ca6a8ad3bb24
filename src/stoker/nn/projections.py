"""Linear layers that may be quantised and may carry a LoRA. Those that share an input run together."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from stoker.nn.nf4 import NF4


def is_linear(module: nn.Module) -> bool:
    """Other subclasses of Linear, such as routers, have a forward pass of their own."""
    return type(module).__name__ in ("Linear", "Conv1D", "FalconLinear")


class Factor(nn.Module):
    """One of a LoRA's two matrices, under the name that PEFT gives it."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class Projection(nn.Module):
    """Takes the place of a linear layer, and its parameters under the same names."""

    def __init__(self, layer: Any, quantize_on: torch.device | None) -> None:
        super().__init__()
        self.is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2 keeps its matrices so
        matrix = layer.weight.T if self.is_transposed else layer.weight
        self.out_features, self.in_features = matrix.shape
        self.nf4 = NF4(matrix, quantize_on) if quantize_on else None
        if not quantize_on:
            self.weight = layer.weight
        self.bias: Tensor | None = layer.bias
        self.lora: tuple[Factor, Factor] | None = None
        self.scale, self.dropout = 1.0, 0.0
        self.compute = torch.float32

    def __getattr__(self, name: str) -> Any:
        # Some models look at a layer's weight, for its type or to use it themselves.
        if name == "weight" and (nf4 := self._modules.get("nf4")):
            matrix = nf4.dense(self.compute)  # type: ignore[operator]
            return matrix.T if self.is_transposed else matrix
        return super().__getattr__(name)

    def add_lora(self, rank: int, scale: float, dropout: float) -> None:
        self.lora_A = Factor(torch.empty(rank, self.in_features))
        self.lora_B = Factor(torch.empty(self.out_features, rank))
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.lora_A.weight, -bound, bound)
        nn.init.zeros_(self.lora_B.weight)
        self.lora, self.scale, self.dropout = (self.lora_A, self.lora_B), scale, dropout

    def matrix(self) -> Tensor | None:
        """Outputs by inputs, unless it is quantised."""
        return None if self.nf4 else self.weight.T if self.is_transposed else self.weight

    def dense_weight(self, merged: bool) -> Tensor:
        """In fp32, and as the original layer would hold it."""
        own = self.matrix()
        matrix = self.nf4.dense(torch.float32) if self.nf4 else own.float()  # type: ignore[union-attr]
        if merged and self.lora:
            down, up = (factor.weight.float() for factor in self.lora)
            matrix = torch.addmm(matrix, up, down, alpha=self.scale)
        return (matrix.T if self.is_transposed else matrix).detach()

    def forward(self, inputs: Tensor) -> Tensor:
        (outputs,) = project(inputs.reshape(-1, self.in_features), [self])
        return outputs.view(*inputs.shape[:-1], self.out_features)


def project(inputs: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
    """Each layer's output for the same rows."""
    dtype = layers[0].compute
    inputs, drops = inputs.to(dtype), any(layer.dropout and layer.training for layer in layers)
    tensors: list[Tensor | None] = []
    for layer in layers:
        factors = [factor.weight for factor in layer.lora] if layer.lora and not drops else [None, None]
        tensors += [layer.matrix(), layer.bias, *factors]
    outputs = list(_Project.apply(inputs, layers, *tensors))
    for number, layer in enumerate(layers):
        if drops and layer.lora:  # each has a mask of its own, so they have nothing to share
            down, up = (factor.weight.to(dtype) for factor in layer.lora)
            low = linear(dropout(inputs, layer.dropout), down)
            outputs[number] = torch.addmm(outputs[number], low, up.T, alpha=layer.scale)
    return outputs


def _cast(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _dense(layer: Projection, matrix: Any) -> Tensor:
    return layer.nf4.dense(layer.compute) if layer.nf4 else matrix.to(layer.compute)


class _Project(torch.autograd.Function):
    """Adds each product onto the one before, where autograd would write and add a tensor for each.

    After the layers come four tensors for each: its matrix, its bias, and its LoRA's A and B.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layers: Sequence[Projection], *tensors: Any) -> tuple[Tensor, ...]:
        matrices = tensors[::4]  # narrowed again in the backward pass, which costs less than keeping them
        biases, ups = (_cast(tensors[start::4], inputs.dtype) for start in (1, 3))
        adapted = [number for number, up in enumerate(ups) if up is not None]
        outputs = [
            linear(inputs, _dense(layer, matrix), bias)
            for layer, matrix, bias in zip(layers, matrices, biases, strict=True)
        ]
        down = low = None
        if adapted:
            # A model's adapters all have one rank and one scale.
            down = torch.cat([tensors[4 * number + 2] for number in adapted])
            down = down.mul_(layers[adapted[0]].scale).to(inputs.dtype)
            low = linear(inputs, down)
            for number, part in zip(adapted, low.chunk(len(adapted), 1), strict=True):
                outputs[number].addmm_(part, ups[number].T)
        is_input_needed = adapted or any(ctx.needs_input_grad[2::4])
        ctx.layers, ctx.adapted = layers, adapted
        ctx.save_for_backward(inputs if is_input_needed else None, down, low, *matrices, *ups)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, low, *rest = ctx.saved_tensors
        layers, adapted, needs = ctx.layers, ctx.adapted, ctx.needs_input_grad
        matrices, ups = rest[: len(layers)], rest[len(layers) :]
        results: list[Tensor | None] = [None] * len(needs)
        to_inputs = []
        for number, gradient in enumerate(gradients):
            if needs[2 + 4 * number]:
                results[2 + 4 * number] = gradient.T @ inputs
            if needs[3 + 4 * number]:
                results[3 + 4 * number] = gradient.sum(0, dtype=torch.float32)
            if needs[0]:
                to_inputs.append((gradient, _dense(layers[number], matrices[number])))
        if adapted:
            of_low = torch.cat([gradients[number] @ ups[number] for number in adapted], 1)
            of_down = (of_low.T @ inputs).float().mul_(layers[adapted[0]].scale)
            parts = zip(adapted, low.chunk(len(adapted), 1), of_down.chunk(len(adapted)), strict=True)
            for number, part, of_own_down in parts:
                results[4 + 4 * number], results[5 + 4 * number] = of_own_down, gradients[number].T @ part
            to_inputs.append((of_low, down))
        if needs[0]:
            results[0] = total = torch.mm(*to_inputs[0])
            for factors in to_inputs[1:]:
                total.addmm_(*factors)
        return tuple(results)
