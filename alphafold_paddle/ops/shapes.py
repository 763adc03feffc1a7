"""The shapes that each op takes. Kernels trust their sizes, so a mismatch must stop before them."""

from collections.abc import Sequence

from paddle import Tensor


def _require(holds: bool, op: str, *tensors: Tensor | None) -> None:
    if not holds:
        raise ValueError(f"{op}: the shapes {[x.shape for x in tensors if x is not None]} do not fit")


def _fits(x: Tensor | None, shape: Sequence[int]) -> bool:
    return x is None or list(x.shape) == list(shape)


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


def add(x: Tensor, update: Tensor, keep: Tensor | None) -> None:
    a, b, c = x.shape
    spreads = any(_fits(keep, [rows, columns, c]) for rows in (a, 1) for columns in (b, 1))
    _require(_fits(update, x.shape) and spreads, "add", x, update, keep)


def adam_update(weights: Tensor, *others: Tensor | None) -> None:
    _require(all(_fits(x, weights.shape[:1]) for x in (weights, *others)), "adam_update", weights, *others)
