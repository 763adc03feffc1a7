"""What each kernel computes, in PyTorch: the float64 reference, and the rivals in speed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from alphafold_paddle.ops.gpu.sums import TILE
from utils.gpu_kernels.cases import ADAM_STEP, EPSILON


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
    logits = torch.einsum("bqhc,bkhc->bhqk", q * q.shape[-1] ** -0.5, k) + bias
    weights = logits.masked_fill(mask[:, None, None] == 0, torch.finfo(q.dtype).min).softmax(-1)
    return torch.einsum("bhqk,bkhc->bqhc", weights, v) * gate.sigmoid()


def library_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
    offsets = bias + ((mask[:, None, None] - 1) * 3e4).to(bias.dtype)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), offsets)
    return out.transpose(1, 2) * gate.sigmoid()


def layer_norm(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], scale.to(x.dtype), offset.to(x.dtype), EPSILON)


def by_channel(x: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
    return (x * logits.sigmoid() * mask[..., None].to(x.dtype)).transpose(1, 2).contiguous()


def triangle(left: Tensor, right: Tensor) -> Tensor:
    return torch.einsum("ick,jck->icj", left, right)


def residual(x: Tensor, update: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
    return x + (update + bias.to(x.dtype)) * keep.to(x.dtype)


def adam(weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor, average: Tensor) -> list[Tensor]:
    scale, first_rate, second_rate, step_size, spread_scale, epsilon, average_rate = ADAM_STEP
    first.lerp_(gradient := gradient * scale, first_rate)
    second.lerp_(gradient.square(), second_rate)
    weights.addcdiv_(first, second.sqrt() * spread_scale + epsilon, value=-step_size)
    return [weights, first, second, average.lerp_(weights, average_rate), weights.bfloat16()]


def squares(gradient: Tensor) -> list[Tensor]:
    return [F.pad(gradient, (0, -len(gradient) % TILE)).reshape(-1, TILE).square().sum(1)]


FORMULAS: dict[str, Callable] = {
    formula.__name__: formula for formula in (attention, layer_norm, by_channel, triangle, residual, adam, squares)
}
