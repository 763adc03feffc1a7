"""Each kernel and a whole block against float64, and their times beside PyTorch's.

Under TRITON_INTERPRET=1 the sizes are small, and there are no times.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from alphafold_paddle.ops.gpu.device import Buffer
from alphafold_paddle.ops.gpu.environment import TILE_TABLE, card_name
from alphafold_paddle.ops.gpu.fused import FusedOps
from utils.gpu_kernels import formulas, torch_framework, tuning
from utils.gpu_kernels.block import FusedBlock, Masks, dropout_of, parameter_shapes
from utils.gpu_kernels.cases import Case, cases
from utils.gpu_kernels.torch_block import TorchBlock
from utils.gpu_kernels.torch_framework import PLACE, Torch

_TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 2e-2}  # relative L2
_BLOCK_TOLERANCE = {"float32": 2e-3, "float16": 4e-2, "bfloat16": 1e-1}  # a rounding switches some of its ReLUs
_CONSTANTS = ("mask", "key")


class _Counting(Torch):
    moved = 0  # bytes that the kernels must read or write, each once

    def launch(self, kernel: object, programs: int, *arguments: object, **constants: object) -> None:
        self.moved += sum(x.size * x.owner.itemsize for x in arguments if isinstance(x, Buffer))
        super().launch(kernel, programs, *arguments, **constants)


def _worst_error(found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    errors = [(ours.double().flatten() - exact.flatten()).norm() / exact.norm() for ours, exact in pairs]
    return float(torch.stack(errors).max().detach())


def _milliseconds(run: Callable[[], object]) -> float:
    return round(triton.testing.do_bench(run, return_mode="median"), 4)


def _graph_milliseconds(run: Callable[[], object]) -> float:
    """Replayed from a CUDA graph: the device's time, without the host's."""
    return round(triton.testing.do_bench_cudagraph(run, return_mode="median"), 4)


# Single kernels


def _inputs(case: Case, dtype: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    inputs = {}
    for (name, shape), kind in zip(case.shapes.items(), case.dtypes(dtype), strict=True):
        values = torch.randn(shape, device=PLACE)
        values = {"mask": values > -1, "second": values.square(), "key": 2**31 * values.sigmoid()}.get(name, values)
        inputs[name] = values.to(getattr(torch, kind))
    if "mask" in inputs:
        inputs["mask"][1] = 0
    return inputs


def _with_gradients(formula: Callable, inputs: dict[str, Tensor]) -> list[Tensor]:
    if "grad" not in inputs:
        return formula(*inputs.values())
    leaves = [x.detach().requires_grad_(name not in _CONSTANTS) for name, x in inputs.items() if name != "grad"]
    out = formula(*leaves)
    return [out, *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], inputs["grad"])]


def _bound(case: Case, device: Torch, inputs: Iterable[Tensor]) -> Callable[[], Sequence[Buffer | None]]:
    return functools.partial(case.run, device, device.dtype, *map(device.buffer, inputs))


def _error(case: Case, device: Torch, inputs: dict[str, Tensor]) -> float:
    exact = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    expected = _with_gradients(formulas.FORMULAS[case.kind], exact)
    if case.kind == "adam":
        expected[-1] = expected[0]
    return _worst_error((x.owner for x in _bound(case, device, map(torch.clone, inputs.values()))() if x), expected)


def _times(case: Case, dtype: str, inputs: dict[str, Tensor]) -> dict[str, object]:
    formula, library = formulas.FORMULAS[case.kind], formulas.library_attention
    rivals = {"eager": formula, "compiled": torch.compile(formula, dynamic=False)}
    if case.kind == "attention":
        rivals |= {"sdpa": library, "compiled_sdpa": torch.compile(library, dynamic=False)}
    theirs = {name: _milliseconds(functools.partial(_with_gradients, way, inputs)) for name, way in rivals.items()}
    _bound(case, counter := _Counting(dtype), inputs.values())()
    moved = counter.moved + (4 * inputs["weights"].nbytes if case.kind == "adam" else 0)  # four are read and written
    ours = _milliseconds(_bound(case, Torch(dtype), inputs.values()))
    card = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    bandwidth = card["mem_clock_rate"] * 2 * card["mem_bus_width"] / 8  # bytes a ms: kHz, and two moves in a cycle
    speed_up, share = min(theirs.values()) / ours, moved / ours / bandwidth
    return {"ms": ours, "pytorch_ms": theirs, "speed_up": round(speed_up, 2), "share_of_bandwidth": round(share, 2)}


def _measure_kernels(dtype: str, only: str) -> Iterator[dict[str, Any]]:
    for case in cases() if PLACE == "cuda" else cases(n_res=20, n_seq=4, weights=5000):
        if only in case.name:
            error = _error(case, Torch(dtype), inputs := _inputs(case, dtype))
            times = _times(case, dtype, inputs) if PLACE == "cuda" else {}
            yield {"case": case.name, "error": error, "right": error <= _TOLERANCE[dtype], **times}


# A whole block


def _measure_block(dtype: str, n_seq: int, n_res: int) -> dict[str, Any]:
    """Forward and backward, with dropout and no recompute. Its error is the outputs' and the gradients' worst."""
    torch.manual_seed(0)
    kind, shapes = getattr(torch, dtype), [(n_seq, n_res, 256), (n_res, n_res, 128)]
    inputs, grads = ([torch.randn(shape, device=PLACE).to(kind) for shape in shapes] for _ in range(2))
    msa_mask, pair_mask = ((torch.rand(shape[:2], device=PLACE) < 0.9).float() for shape in shapes)
    mean_factor = 1 / (1e-3 + msa_mask.T @ msa_mask)
    masks = Masks(msa_mask, msa_mask.T.contiguous(), pair_mask, pair_mask.T.contiguous(), mean_factor)
    weights, key = {}, torch.tensor([7, 8], device=PLACE)
    for name, shape in parameter_shapes().items():
        fan_in = shape[0] * (shape[1] if name.endswith("output_w") else 1)
        weights[name] = torch.randn(shape, device=PLACE) / fan_in**0.5 + name.endswith("scale")

    def parameters(as_type: torch.dtype) -> dict[str, Tensor]:
        return {name: x.to(as_type, copy=True).requires_grad_() for name, x in weights.items()}

    def plain(as_type: torch.dtype) -> TorchBlock:
        sites = {name: dropout_of(name, key) for name in {name.partition(".")[0] for name in weights}}
        drawn = {
            name: formulas.dropout_mask(x, shapes["msa" not in name]).to(as_type) for name, x in sites.items() if x
        }
        return TorchBlock(parameters(as_type), masks, drawn, formulas.attention)

    def run(block: Callable[..., tuple[Tensor, Tensor]], as_type: torch.dtype = kind) -> list[Tensor]:
        leaves = [x.to(as_type).detach().requires_grad_() for x in inputs]
        torch.autograd.backward(outputs := block(*leaves), [x.to(as_type) for x in grads])
        return [*outputs, *(x.grad for x in leaves)]

    ops = FusedOps(Torch(dtype), dtype, dtype)
    ours = FusedBlock(ops, lambda x: x.transpose(0, 1).contiguous(), parameters(torch.float32), masks, key)
    for parameter in ours.parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    found, expected = (
        [*run(block, as_type), torch.cat([x.grad.flatten() for x in block.parameters.values()])]
        for block, as_type in ((ours, kind), (plain(torch.float64), torch.float64))
    )
    error = _worst_error(found, expected)
    del found, expected  # their graphs tie the parameters to this stream
    result = {"case": f"block [{n_seq}, {n_res}]", "error": error, "right": error <= _BLOCK_TOLERANCE[dtype]}
    if PLACE == "cpu":
        return result
    eager = plain(kind)
    rivals = {"eager": eager, "sdpa": replace(eager, attention=formulas.library_attention)}
    rivals |= {f"compiled_{name}": torch.compile(block.__call__, dynamic=False) for name, block in rivals.items()}
    result |= {"ms": _milliseconds(lambda: run(ours)), "graph_ms": _graph_milliseconds(lambda: run(ours))}
    return result | {"pytorch_ms": {name: _milliseconds(functools.partial(run, x)) for name, x in rivals.items()}}


def measure(dtype: str, only: str) -> bool:
    """Prints a line of JSON for each case. Returns whether all were right."""
    if torch_framework.start():
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        print(json.dumps({"card": torch.cuda.get_device_name(), **versions}))
    verdicts = []
    for result in _measure_kernels(dtype, only):
        print(json.dumps(result), flush=True)
        verdicts.append(result["right"])
    if only in "block":
        print(json.dumps(result := _measure_block(dtype, *((128, 256) if PLACE == "cuda" else (5, 7)))))
        verdicts.append(result["right"])
    return bool(verdicts) and all(verdicts)


def tune(dtype: str, only: str) -> bool:
    """The table is written only if the kernels are right with it."""
    if (capability := torch_framework.start()) is None:
        raise SystemExit("tune needs a GPU")
    device, chosen = Torch(dtype), [case for case in cases() if only in case.name]
    runs = (_bound(case, device, _inputs(case, dtype).values()) for case in chosen)
    table = tuning.tune(device, runs, _graph_milliseconds)
    if wrong := [case.name for case in chosen if not _error(case, device, _inputs(case, dtype)) <= _TOLERANCE[dtype]]:
        print(json.dumps({"wrong": wrong}))
        return False
    tuning.save(TILE_TABLE, card_name(capability), table)
    return True
