"""Low-rank adaptation (Hu et al., 2021): a projection is W0 + scale A B, and only A and B are trained.

The model always holds the merged matrix, so no layer, kernel or layout knows of it, and every export is merged.
The gradients of A and B are linear in the matrix's, so each rank takes them from its own part of it, before any sum.
"""

import math

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from alphafold_paddle.arrays import Array, Arrays
from alphafold_paddle.randomness import Key
from alphafold_paddle.weights.selection import as_matrix
from ppfleetx_ext.gradients import split_axes


class Adapter:
    def __init__(self, name: str, weights: Tensor, rank: int, scale: float, seed: int) -> None:
        """B starts at zero, so the model starts as it was."""
        self.name, self.weights, self.scale = name, weights, scale
        inputs, outputs = as_matrix(name, weights.shape)
        self.base = weights.detach().clone().reshape([inputs, outputs])
        first = Key(seed).at("lora", name).rng().standard_normal((inputs, rank), np.float32) / math.sqrt(inputs)
        self.a, self.b = (
            EagerParamBase.from_tensor(x) for x in (paddle.to_tensor(first), paddle.zeros([rank, outputs]))
        )
        self.a.split_axes = self.b.split_axes = split_axes(weights)

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {f"{self.name}.lora_a": self.a, f"{self.name}.lora_b": self.b}

    @property
    def base_name(self) -> str:
        return f"{self.name}.lora_base"

    @paddle.no_grad()
    def merge(self) -> None:
        merged = self.base + self.scale * paddle.matmul(self.a, self.b)
        paddle.assign(merged.reshape(self.weights.shape), self.weights)

    def merged(self, values: Arrays, base: Array) -> Array:
        """The same on the host, with A and B from `values`."""
        a, b = (values[name] for name in self.parameters)
        return (base + np.float32(self.scale) * (a @ b)).reshape(self.weights.shape)

    @paddle.no_grad()
    def pass_gradient_on(self) -> None:
        """From the matrix, whose own is then dropped, to A and B. Under BP only one rank has any."""
        if (whole := self.weights.grad) is not None:
            gradient = whole.reshape(self.base.shape)
            self.a.grad.add_(self.scale * paddle.matmul(gradient, self.b, transpose_y=True))
            self.b.grad.add_(self.scale * paddle.matmul(self.a, gradient, transpose_x=True))
            self.weights.clear_gradient(False)
