"""Each kernel against float64, and its time beside PyTorch's. Under TRITON_INTERPRET=1: small sizes, and no times."""

import functools
import json
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from alphafold_paddle.ops.gpu.device import Buffer, Device
from utils.gpu_kernels.cases import Case, cases
from utils.gpu_kernels.formulas import FORMULAS, library_attention

_TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 2e-2}  # relative L2
_CONSTANTS = ("mask", "keep")
_PLACE = "cpu" if triton.knobs.runtime.interpret else "cuda"


def _buffer(x: Tensor) -> Buffer:
    return Buffer(x.data_ptr(), tuple(x.shape), str(x.dtype).removeprefix("torch."), x)


class _Torch(Device):
    moved = 0  # bytes that the kernels must read or write, each once

    def empty(self, shape: Sequence[int], dtype: str) -> Buffer:
        return _buffer(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=_PLACE))

    def launch(self, kernel: object, programs: int, *arguments: object, **constants: object) -> None:
        self.moved += sum(x.owner.nbytes for x in arguments if isinstance(x, Buffer))
        super().launch(kernel, programs, *arguments, **constants)


def _inputs(case: Case, dtype: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    inputs = {}
    for (name, shape), kind in zip(case.shapes.items(), case.dtypes(dtype), strict=True):
        values = torch.randn(shape, device=_PLACE)
        values = values > -1 if name in _CONSTANTS else values.square() if name == "second" else values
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


def _error(case: Case, dtype: str, inputs: dict[str, Tensor]) -> float:
    expected = _with_gradients(FORMULAS[case.kind], {name: x.double() for name, x in inputs.items()})
    if case.kind == "adam":
        expected[-1] = expected[0]
    found = case.run(_Torch(), dtype, *(_buffer(x.clone()) for x in inputs.values()))
    pairs = zip((x.owner.double() for x in found if x), expected, strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max().detach())


def _milliseconds(run: Callable[[], object]) -> float:
    return round(triton.testing.do_bench(run, return_mode="median"), 4)


def _times(case: Case, dtype: str, inputs: dict[str, Tensor], bandwidth: float) -> dict[str, object]:
    formula, buffers = FORMULAS[case.kind], [*map(_buffer, inputs.values())]
    rivals = {"eager": formula, "compiled": torch.compile(formula, dynamic=False)}
    if case.kind == "attention":
        rivals |= {"sdpa": library_attention, "compiled_sdpa": torch.compile(library_attention, dynamic=False)}
    theirs = {name: _milliseconds(functools.partial(_with_gradients, way, inputs)) for name, way in rivals.items()}
    case.run(counter := _Torch(), dtype, *buffers)
    moved = counter.moved + (4 * inputs["weights"].nbytes if case.kind == "adam" else 0)  # four are read and written
    ours = _milliseconds(lambda: case.run(_Torch(), dtype, *buffers))
    speed = {
        "speed_up": round(min(theirs.values()) / ours, 2),
        "share_of_bandwidth": round(moved / ours / bandwidth, 2),
    }
    return {"ms": ours, "pytorch_ms": theirs, **speed}


def _rated_bandwidth() -> float:
    """Bytes a millisecond. The clock is in kHz, and a bus moves twice in a cycle."""
    card = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    print(json.dumps({"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}))
    return card["mem_clock_rate"] * 2 * card["mem_bus_width"] / 8


def measure(dtype: str, only: str) -> bool:
    """Prints a line of JSON for each case. Returns whether all were right."""
    if _PLACE == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. With TRITON_INTERPRET=1 and --dtype float16, the checks run on the CPU")
    bandwidth, verdicts = _rated_bandwidth() if _PLACE == "cuda" else None, []
    for case in cases() if bandwidth else cases(n_res=20, n_seq=4, parameters=5000):
        if only in case.name:
            error = _error(case, dtype, inputs := _inputs(case, dtype))
            verdicts.append(error <= _TOLERANCE[dtype])
            times = _times(case, dtype, inputs, bandwidth) if bandwidth else {}
            print(json.dumps({"case": case.name, "error": error, "right": verdicts[-1], **times}), flush=True)
    return bool(verdicts) and all(verdicts)
