"""The shapes that each op takes. Kernels trust their sizes, so a mismatch must stop before them."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from alphafold_paddle.ops.arguments import Dense, Dropout, Norm


def _require(holds: bool, op: str, *tensors: Tensor | None) -> None:
    if not holds:
        raise ValueError(f"{op}: the shapes {[x.shape for x in tensors if x is not None]} do not fit")


def _fits(x: Tensor | None, shape: Sequence[int]) -> bool:
    return x is None or [*x.shape] == [*shape]


def linear(x: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    _require(x.shape[-1] == weights.shape[0] and _fits(bias, weights.shape[1:]), "linear", x, weights, bias)


def matmul(a: Tensor, b: Tensor) -> None:
    _require(_fits(a, [b.shape[0], a.shape[1], b.shape[1]]), "matmul", a, b)


def layer_norm(x: Tensor, scale: Tensor, offset: Tensor) -> None:
    _require(_fits(scale, width := x.shape[-1:]) and _fits(offset, width), "layer_norm", x, scale, offset)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor | None, gate: Tensor | None) -> None:
    (b, n_q, h, c), (_, n_k, _, c_v), others = q.shape, v.shape, (k, v, mask, bias, gate)
    wanted = [[b, n_k, h, c], [b, n_k, h, c_v], [b, n_k], [h, n_q, n_k], [b, n_q, h, c_v]]
    _require(all(map(_fits, others, wanted)), "attention", q, *others)


def by_channel(x: Tensor, logits: Tensor | None, factor: Tensor) -> None:
    _require(x.ndim == 3 and _fits(logits, x.shape) and _fits(factor, x.shape[:2]), "by_channel", x, logits, factor)


def triangle_product(left: Tensor, right: Tensor) -> None:
    _require(left.ndim == 3 and left.shape[1:] == right.shape[1:], "triangle_product", left, right)


def outer_product(left: Tensor, right: Tensor, weights: Tensor, bias: Tensor, factor: Tensor) -> None:
    (rows, c, depth), columns = left.shape, right.shape[0]
    wanted = [[columns, c, depth], [c, c, bias.shape[0]], [rows, columns]]
    _require(all(map(_fits, (right, weights, factor), wanted)), "outer_product", left, right, weights, bias, factor)


def gate(x: Tensor, logits: Tensor | None, factor: Tensor | None) -> None:
    shape = (x if logits is None else logits).shape
    spreads = _fits(x, shape) or _fits(x, [*shape[:-2], 1, shape[-1]])
    _require(spreads and _fits(factor, shape[:-1]), "gate", x, logits, factor)


def add(x: Tensor | None, update: Tensor, keep: Dropout | Tensor | None) -> None:
    _require(_fits(x, shape := update.shape) and len(shape) in (2, 3), "add", x, update)
    if isinstance(keep, Tensor):
        spreads = keep.ndim == len(shape) and all(a in (b, 1) for a, b in zip(keep.shape, shape, strict=True))
        _require(spreads, "add", update, keep)
    elif keep:
        _require(keep.key.shape == [2] and keep.key.dtype == paddle.int64, "add", keep.key)


def _projections(op: str, x: Tensor, mask: Tensor | None, norm: Norm, layers: Sequence[Dense]) -> list[list[int]]:
    """Checks a grid with its mask and the layers that read it. Returns the shapes of their outputs."""
    _require(x.ndim == 3 and _fits(mask, x.shape[:2]), op, x, mask)
    layer_norm(x, norm.scale, norm.offset)
    found, width = [], x.shape[-1]
    for layer in layers:
        height, *out = layer.weights.shape
        _require(height == width and _fits(layer.bias, out), op, x, layer.weights, layer.bias)
        found.append(out)
    return found


def _output(op: str, layer: Dense, *shape: int) -> None:
    _require(_fits(layer.weights, shape) and _fits(layer.bias, shape[-1:]), op, layer.weights, layer.bias)


def transition(x: Tensor, norm: Norm, first: Dense, second: Dense) -> None:
    ((hidden,),) = _projections("transition", x, None, norm, [first])
    _output("transition", second, hidden, second.weights.shape[-1])


def self_attention(x: Tensor, mask: Tensor, norm: Norm, layers: Sequence[Dense], output: Dense) -> None:
    q, k, v, gate, *_ = _projections("self_attention", x, mask, norm, layers)
    holds = q == k and v == gate and len(q) == len(v) == 2 and q[0] == v[0] and all(y.bias is None for y in layers[:3])
    _require(holds, "self_attention", *(layer.weights for layer in layers))
    _output("self_attention", output, *v, output.weights.shape[-1])


def pair_bias(bias: Tensor | None, x: Tensor, query_weights: Tensor) -> None:
    _require(_fits(bias, [query_weights.shape[1], x.shape[1], x.shape[1]]), "self_attention", x, bias)


def triangle_multiplication(
    x: Tensor, mask: Tensor, norm: Norm, layers: Sequence[Dense], center_norm: Norm, output: Dense
) -> None:
    *edges, (out,) = _projections(op := "triangle_multiplication", x, mask, norm, layers)
    holds = edges == [edges[0]] * 4 and _fits(center_norm.scale, edges[0]) and _fits(center_norm.offset, edges[0])
    _require(holds, op, center_norm.scale, center_norm.offset, *(layer.weights for layer in layers))
    _output(op, output, *edges[0], out)


def outer_operands(x: Tensor, mask: Tensor, norm: Norm, left: Dense, right: Dense) -> None:
    lefts, rights = _projections("outer_operands", x, mask, norm, [left, right])
    _require(lefts == rights and len(lefts) == 1, "outer_operands", left.weights, right.weights)


def adam_update(weights: Tensor, *others: Tensor | None) -> None:
    _require(all(_fits(x, weights.shape[:1]) for x in (weights, *others)), "adam_update", weights, *others)
