"""Attention's gradients. Each sums over another axis (keys, queries, batch), so each has a kernel, without atomics.

With E = 2^(logits - largest), the weights are E / total. `_through_gate` divides by the total once, so that the
others use E as it is: d v = E^T d_out, and d logits = E (d_out v^T - shift).
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from alphafold_paddle.ops.gpu.attention import (
    Inputs,
    Saved,
    head_at,
    load_bias,
    load_gate,
    load_head,
    logits_of,
    padded,
    settings,
    tile_of,
)
from alphafold_paddle.ops.gpu.device import Buffer, Device, tiles
from alphafold_paddle.ops.gpu.sums import PROGRAMS, sum_rows


@triton.jit
def _through_gate(
    grad: tl.tensor, gate: tl.tensor, gate_bias: tl.tensor, out: tl.tensor, total: tl.tensor, d_out: tl.tensor,
    d_gate: tl.tensor, d_gate_biases: tl.tensor, shift: tl.tensor, Q: int,
    H: tl.constexpr, C_V: tl.constexpr, STRIDE: tl.constexpr, QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    b, h, i = tile_of(Q, H, QUERIES)
    at, real = head_at(b, h, i, Q, H, C_V, 0)
    values = tl.load(grad + at, real, 0.0).to(tl.float32)
    along = values * tl.load(out + at, real, 0.0).to(tl.float32)
    if gate is not None:
        opening = load_gate(gate, gate_bias, b, h, i, Q, H, C_V, STRIDE)
        gate_at, _ = head_at(b, h, i, Q, H, C_V, STRIDE)
        tl.store(d_gate + gate_at, along * (1 - opening), real)
        values *= opening
        if gate_bias is not None:
            down, columns = tl.cdiv(Q, QUERIES), tl.arange(0, padded(C_V))
            part = (b * down + tl.program_id(0) % down) * H + h
            tl.store(d_gate_biases + part * C_V + columns, tl.sum(along * (1 - opening), 0), columns < C_V)
    share = 1 / tl.load(total + (b * H + h) * Q + i, i < Q, 1.0)
    tl.store(d_out + at, values * share[:, None], real)
    tl.store(shift + (b * H + h) * Q + i, tl.sum(along, 1) * share, i < Q)


@triton.jit
def _softmax_backward(
    logits: tl.tensor, kept: tl.tensor, d_weights: tl.tensor, largest: tl.tensor, shift: tl.tensor, i: tl.tensor, Q: int
) -> tuple:
    """E, and the gradient of the natural logits. Queries past Q get zeros."""
    weights = tl.exp2(logits - tl.load(largest + i, i < Q, float("inf")))
    return weights, tl.where(kept, weights * (d_weights - tl.load(shift + i, i < Q, 0.0)), 0.0)


@triton.jit
def _keys_and_values(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor, bias: tl.tensor, d_out: tl.tensor, largest: tl.tensor,
    shift: tl.tensor, d_k: tl.tensor, d_v: tl.tensor, Q: int, K: int, scale: float,
    H: tl.constexpr, C: tl.constexpr, C_V: tl.constexpr, STRIDE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Keys run down its tiles, so that no result of a product has to be transposed."""
    b, h, j = tile_of(K, H, KEYS)
    keys = load_head(k, b, h, j, K, H, C, STRIDE).to(OPERAND)
    values = load_head(v, b, h, j, K, H, C_V, STRIDE).to(OPERAND)
    d_keys, d_values = tl.zeros([KEYS, padded(C)], tl.float32), tl.zeros([KEYS, padded(C_V)], tl.float32)
    row = (b * H + h) * Q
    for start in range(0, Q, QUERIES):
        i = start + tl.arange(0, QUERIES)
        queries = load_head(q, b, h, i, Q, H, C, STRIDE).to(OPERAND)
        grads = load_head(d_out, b, h, i, Q, H, C_V, 0).to(OPERAND)
        products = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
        offsets = load_bias(bias, h, i[None, :], j[:, None], Q, K)
        logits, kept = logits_of(products, offsets, mask + b * K, j[:, None], K, scale)
        d_weights = tl.dot(values, tl.trans(grads), input_precision=PRECISION)
        weights, d_logits = _softmax_backward(logits, kept, d_weights, largest + row, shift + row, i[None, :], Q)
        d_values = tl.dot(weights.to(OPERAND), grads, d_values, input_precision=PRECISION)
        d_keys = tl.dot(d_logits.to(OPERAND), queries, d_keys, input_precision=PRECISION)
    key_at, key_is_real = head_at(b, h, j, K, H, C, STRIDE)
    tl.store(d_k + key_at, d_keys * scale, key_is_real)
    value_at, value_is_real = head_at(b, h, j, K, H, C_V, STRIDE)
    tl.store(d_v + value_at, d_values, value_is_real)


@triton.jit
def _logit_gradients(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, grads: tl.tensor, offsets: tl.tensor, mask: tl.tensor,
    largest: tl.tensor, shift: tl.tensor, i: tl.tensor, j: tl.tensor, Q: int, K: int, scale: float,
    PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[queries, keys]."""
    products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    logits, kept = logits_of(products, offsets, mask, j[None, :], K, scale)
    d_weights = tl.dot(grads, tl.trans(values), input_precision=PRECISION)
    _, d_logits = _softmax_backward(logits, kept, d_weights, largest, shift, i[:, None], Q)
    return d_logits


@triton.jit
def _queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor, bias: tl.tensor, d_out: tl.tensor, largest: tl.tensor,
    shift: tl.tensor, d_q: tl.tensor, Q: int, K: int, scale: float,
    H: tl.constexpr, C: tl.constexpr, C_V: tl.constexpr, STRIDE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    b, h, i = tile_of(Q, H, QUERIES)
    queries = load_head(q, b, h, i, Q, H, C, STRIDE).to(OPERAND)
    grads = load_head(d_out, b, h, i, Q, H, C_V, 0).to(OPERAND)
    d_queries, row = tl.zeros([QUERIES, padded(C)], tl.float32), (b * H + h) * Q
    for start in range(0, K, KEYS):
        j = start + tl.arange(0, KEYS)
        keys = load_head(k, b, h, j, K, H, C, STRIDE).to(OPERAND)
        values = load_head(v, b, h, j, K, H, C_V, STRIDE).to(OPERAND)
        offsets = load_bias(bias, h, i[:, None], j[None, :], Q, K)
        d_logits = _logit_gradients(
            queries, keys, values, grads, offsets, mask + b * K, largest + row, shift + row,
            i, j, Q, K, scale, PRECISION,
        )  # fmt: skip
        d_queries = tl.dot(d_logits.to(OPERAND), keys, d_queries, input_precision=PRECISION)
    at, real = head_at(b, h, i, Q, H, C, STRIDE)
    tl.store(d_q + at, d_queries * scale, real)


@triton.jit
def _bias(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor, bias: tl.tensor, d_out: tl.tensor, largest: tl.tensor,
    shift: tl.tensor, parts: tl.tensor, B: int, shares: int, Q: int, K: int, scale: float,
    H: tl.constexpr, C: tl.constexpr, C_V: tl.constexpr, STRIDE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps one tile of the bias, and goes through its share of the batch."""
    rest, h, i = tile_of(Q, H, QUERIES)
    share, j = rest // tl.cdiv(K, KEYS), (rest % tl.cdiv(K, KEYS)).to(tl.int32) * KEYS + tl.arange(0, KEYS)
    offsets, d_bias = load_bias(bias, h, i[:, None], j[None, :], Q, K), tl.zeros([QUERIES, KEYS], tl.float32)
    for passed in range(0, B - share, shares):
        b = share + passed
        queries = load_head(q, b, h, i, Q, H, C, STRIDE).to(OPERAND)
        grads = load_head(d_out, b, h, i, Q, H, C_V, 0).to(OPERAND)
        keys = load_head(k, b, h, j, K, H, C, STRIDE).to(OPERAND)
        values = load_head(v, b, h, j, K, H, C_V, STRIDE).to(OPERAND)
        row = (b * H + h) * Q
        d_bias += _logit_gradients(
            queries, keys, values, grads, offsets, mask + b * K, largest + row, shift + row,
            i, j, Q, K, scale, PRECISION,
        )  # fmt: skip
    tl.store(parts + ((share * H + h) * Q + i[:, None]) * K + j[None, :], d_bias, (i < Q)[:, None] & (j < K)[None, :])


def backward(
    device: Device,
    inputs: Inputs,
    saved: Saved,
    arithmetic: str,
    grad: Buffer,
    results: Sequence[Buffer | None] | None = None,
) -> list[Buffer | None]:
    """For q, k, v, the bias and the gate; and partial sums [P, H c] for the gate's bias.

    `results` are where those for q, k, v and the gate are to go, laid out as they are.
    """
    q, k, v, mask, bias, gate, gate_bias = inputs
    d_q, d_k, d_v, d_gate = results or (x and device.like(x) for x in (q, k, v, gate))
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    d_out, shift = device.like(grad), device.like(saved.total)

    named = settings(device, "queries", inputs, arithmetic)
    down = tiles(queries, named["QUERIES"])
    d_gate_biases = gate_bias and device.empty([batch * down, gate_bias.size], "float32")
    sizes = {name: named[name] for name in ("Q", "H", "C_V", "STRIDE", "QUERIES")}
    buffers = grad, gate, gate_bias, saved.out, saved.total, d_out, d_gate, d_gate_biases, shift
    device.launch(_through_gate, batch * heads * down, *buffers, **sizes)
    shared = q, k, v, mask, bias, d_out, saved.largest, shift
    device.launch(_queries, batch * heads * down, *shared, d_q, **named)

    named = settings(device, "keys", inputs, arithmetic)
    device.launch(_keys_and_values, batch * heads * tiles(keys, named["KEYS"]), *shared, d_k, d_v, **named)
    if bias is None:
        return [d_q, d_k, d_v, None, d_gate, d_gate_biases]

    named = settings(device, "bias", inputs, arithmetic)
    programs = heads * tiles(queries, named["QUERIES"]) * tiles(keys, named["KEYS"])
    shares = min(tiles(PROGRAMS, programs), batch)
    parts = device.empty([shares, *bias.shape], "float32")
    device.launch(_bias, shares * programs, *shared, parts, batch, shares, **named)
    return [d_q, d_k, d_v, sum_rows(device, parts, bias.dtype), d_gate, d_gate_biases]
