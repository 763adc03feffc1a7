"""The same block in plain PyTorch: the float64 reference, and the rival in speed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from utils.gpu_kernels.block import COLUMN, EDGES, ENDING, INCOMING, OUTER, OUTGOING, ROW, STARTING, Masks
from utils.gpu_kernels.formulas import layer_norm


@dataclass
class TorchBlock:
    parameters: Mapping[str, Tensor]  # in the activations' type, so that it is charged for no rounding
    masks: Masks
    dropout: Mapping[str, Tensor]  # by sub-layer, drawn beforehand
    attention: Callable[..., Tensor]  # one of `formulas`

    def __call__(self, msa: Tensor, pair: Tensor) -> tuple[Tensor, Tensor]:
        p, masks = self.parameters, self.masks
        bias = self._norm(f"{ROW}.feat_2d_norm", pair) @ p[f"{ROW}.feat_2d_weights"]
        msa_t = self._attend(ROW, msa, masks.msa, bias).transpose(0, 1)
        msa_t = self._transition("msa_transition", self._attend(COLUMN, msa_t, masks.msa_t))

        normed, mask = self._norm(f"{OUTER}.layer_norm_input", msa_t), masks.msa_t[..., None].to(msa.dtype)
        left, right = (self._linear(f"{OUTER}.{side}_projection", normed) * mask for side in ("left", "right"))
        outer = torch.einsum("isa,jsb->ijab", left, right).flatten(2) @ p[f"{OUTER}.output_w"].flatten(0, 1)
        pair = pair + (outer + p[f"{OUTER}.output_b"]) * masks.mean_factor[..., None].to(pair.dtype)

        pair = self._multiply(OUTGOING, pair, masks.pair)
        pair = self._multiply(INCOMING, pair.transpose(0, 1), masks.pair_t).transpose(0, 1)
        pair = self._attend(STARTING, pair, masks.pair)
        pair = self._attend(ENDING, pair.transpose(0, 1), masks.pair_t).transpose(0, 1)
        return msa_t.transpose(0, 1), self._transition("pair_transition", pair)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return layer_norm(x, self.parameters[f"{name}.scale"], self.parameters[f"{name}.offset"])

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.parameters[f"{name}.weights"].T, self.parameters[f"{name}.bias"])

    def _add(self, name: str, x: Tensor, update: Tensor) -> Tensor:
        return x + (update * self.dropout[name] if name in self.dropout else update)

    def _attend(self, name: str, x: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
        p, own, normed = self.parameters, f"{name}.attention", self._norm(f"{name}.query_norm", x)
        kinds = "query", "key", "value", "gating"
        q, k, v, gate = (torch.einsum("bla,ahc->blhc", normed, p[f"{own}.{kind}_w"]) for kind in kinds)
        if name in (STARTING, ENDING):
            bias = normed @ p[f"{name}.feat_2d_weights"]
        bias = x.new_zeros([1, 1, 1]) if bias is None else bias.permute(2, 0, 1).contiguous()
        heads = self.attention(q, k, v, mask, bias, gate + p[f"{own}.gating_b"]).flatten(2)
        return self._add(name, x, F.linear(heads, p[f"{own}.output_w"].flatten(0, 1).T, p[f"{own}.output_b"]))

    def _transition(self, name: str, x: Tensor) -> Tensor:
        hidden = self._linear(f"{name}.transition1", self._norm(f"{name}.input_layer_norm", x))
        return x + self._linear(f"{name}.transition2", hidden.relu())

    def _multiply(self, name: str, x: Tensor, mask: Tensor) -> Tensor:
        normed, factor = self._norm(f"{name}.layer_norm_input", x), mask[..., None].to(x.dtype)
        left, left_gate, right, right_gate, gate = (self._linear(f"{name}.{layer}", normed) for layer in EDGES)
        edges = left * left_gate.sigmoid() * factor, right * right_gate.sigmoid() * factor
        product = self._norm(f"{name}.center_layer_norm", torch.einsum("ikc,jkc->ijc", *edges))
        return self._add(name, x, self._linear(f"{name}.output_projection", product) * gate.sigmoid())
