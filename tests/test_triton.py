"""The Triton kernels under their Paddle binding, run by Triton's interpreter; and compiled for real cards."""

import json
import os
import sys
from unittest import mock

import numpy as np
import paddle
import pytest
from models import cosine, flat
from op_cases import adam, add, attention, linear, normal, project
from reference import ROOT
from runs import command, settings, small_run, train_here

from alphafold_paddle import UserError
from alphafold_paddle.ops import plain, select, tf32
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.self_check import errors_against_plain, run_op, tolerance

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
pytest.importorskip("triton")

from alphafold_paddle.ops.gpu import attention_backward, backend, gate, layer_norm, residual
from alphafold_paddle.ops.gpu.backend import GpuOps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

CASES = [
    attention(3, 67, 67, 2, 32, 32),
    attention(2, 70, 131, 1, 8, 8),
    attention(2, 33, 20, 1, 64, 64, bias=False),
    attention(4, 1, 3, 2, 16, 7, bias=False, gate=False),
    attention(3, 17, 4, 1, 24, 49),
    linear(130, 65, 33),
    project(33, 21, [3, 7], [3, 7], [4]),
    *(("layer_norm", {"x": normal(171, c) + 3, "scale": normal(c), "offset": normal(c)}) for c in (3, 64, 385)),
    ("triangle_product", {"left": normal(1, 1, 1), "right": normal(1, 1, 1)}),
    ("triangle_product", {"left": normal(51, 3, 41), "right": normal(131, 3, 41)}),
    ("by_channel", {"x": normal(3, 131, 70), "logits": 30 * normal(3, 131, 70), "factor": normal(3, 131)}),
    ("by_channel", {"x": normal(2, 1, 3), "logits": None, "factor": normal(2, 1)}),
    ("gate", {"x": normal(9, 7, 300), "logits": 30 * normal(9, 7, 300), "factor": normal(9, 7)}),
    ("gate", {"x": normal(9, 1, 35), "logits": normal(9, 31, 35)}),
    *(add(*keep) for keep in [(), (1, 7), (5, 1), (5, 7)]),
    ("l2_norm", {"x": normal(10_007)}),
    adam(3001, average=True),
    adam(3, average=False),
]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """So that each program takes several tiles, as at full size."""
    for module in (attention_backward, layer_norm, residual):
        monkeypatch.setattr(module, "PROGRAMS", 2)


@pytest.fixture
def card(monkeypatch):
    """Paddle seems to have an H100."""
    monkeypatch.setattr(select, "gpu_capability", lambda: 9)
    monkeypatch.setattr(backend, "use_paddles_stream", lambda: None)
    select._checked.cache_clear()
    yield
    select._checked.cache_clear()


# The interpreter's bf16 product is wrong, so fp16 stands for both.
@pytest.mark.parametrize("precision", [Precision.FP32, Precision.FP16_O1, Precision.FP16_O2])
@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_a_kernel_equals_its_twin(name, arguments, precision):
    errors = errors_against_plain(ops := GpuOps(precision), name, arguments)
    assert all(error <= tolerance(ops) for error in errors.values()), errors


def test_the_bias_gradient_sums_shares_of_the_batch(monkeypatch):
    monkeypatch.setattr(attention_backward, "PROGRAMS", 6)
    assert max(errors_against_plain(GpuOps(), *attention(7, 9, 9, 2, 8, 8)).values()) < 2e-5


def test_large_logits_and_masked_garbage_do_no_harm():
    name, arguments = attention(3, 20, 40, 1, 8, 8)
    arguments["bias"] = 200 * arguments["bias"]
    arguments["k"][0, arguments["mask"][0] == 0] = 1e6
    assert max(errors_against_plain(GpuOps(), name, arguments).values()) < 1e-3


def test_a_kernel_that_fails_on_the_card_is_not_used(card):
    with mock.patch.object(gate, "forward", side_effect=RuntimeError("no C compiler")):
        ops, obstacle = select.select_ops("auto")
    assert ops.name == "plain" and "Triton failed with RuntimeError: no C compiler" in obstacle

    select._checked.cache_clear()
    real = layer_norm.forward
    with (
        mock.patch.object(layer_norm, "forward", lambda *x: real(*x[:4], 1.0, x[5])),
        pytest.raises(UserError, match="the fused layer_norm failed its self-check"),
    ):
        select.select_ops("fused")


def test_an_old_card_is_told_what_it_can_run(monkeypatch):
    monkeypatch.setattr(select, "gpu_capability", lambda: 7)
    for precision, advice in ((Precision.BF16_O2, "--precision fp16"), (Precision.TF32, "--precision fp32")):
        with pytest.raises(UserError, match=advice):
            select.select_ops("auto", precision)
    assert "compute capability 8.0" in select.select_ops("auto", Precision.FP16_O2)[1]


@pytest.mark.parametrize(("name", "arguments"), [linear(6, 5, 4), attention(2, 3, 4, 2, 5, 5)])
def test_tf32_is_on_for_the_trunks_products_alone(name, arguments):
    switches, expected = [], run_op(plain.Ops(), name, arguments)
    with mock.patch.object(tf32, "allow_tf32", switches.append):
        run_op(plain.Ops(Precision.TF32).fp32, name, arguments)
        assert not switches
        found = run_op(plain.Ops(Precision.TF32), name, arguments)
    assert switches == [True, False] * (3 if name == "linear" else 6)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, atol=1e-5)


def test_the_update_writes_the_copy_that_products_read():
    weights, x = paddle.ones([128]), paddle.ones([1, 8])
    ops, matrix = GpuOps(Precision.FP16_O2).for_weights(weights), weights._slice(64, 128).reshape([8, 8])
    buffers = paddle.ones([128]), paddle.zeros([128]), paddle.zeros([128]), None
    ops.adam_update(weights, *buffers, plain.AdamStep(1, 1, 1, 0.25, 1, 0, 0))
    assert ops.linear(x, matrix).numpy().tolist() == [[6] * 8]
    weights.scale_(2)
    assert ops.linear(x, matrix).numpy().max() == 6 and ops.fp32.linear(x, matrix).numpy().max() == 12
    ops.weights_changed()
    assert ops.linear(x, matrix).numpy().max() == 12


@pytest.mark.slow
def test_training_on_the_kernels_follows_the_plain_run(card, tmp_path):
    trunk = "model__embeddings_and_evoformer__"
    sizes = {f"{trunk}evoformer_num_block": 1, "train__crop_size": 5, "model__num_recycle": 0}
    sizes |= {"data__eval__max_msa_clusters": 4, "data__common__max_extra_msa": 2, "data__eval__max_templates": 1}
    flags = [*small_run("")[2:], "--model_name", "tiny", "--train_step", 2, "--precision", "fp16", "--amp_level", "O2"]
    flags += settings(**sizes, model__global_config__zero_init=False, model__global_config__use_remat=False)
    flags += settings(train__optimizer__lr=3e-3, train__loss_scale__initial=16)
    ours, twin = (train_here(tmp_path / kernels, [*flags, "--kernels", kernels]) for kernels in ("fused", "plain"))
    assert json.loads((ours.folder / "runs.jsonl").read_text())["execution"]["kernels"] == "Triton"
    assert [state["updates"] for state in ours.states()] == [1, 2]
    for step, expected in zip(ours.steps, twin.steps, strict=True):
        assert step["loss"] == pytest.approx(expected["loss"], rel=5e-3)
    assert cosine(flat(ours.gradient), flat(twin.gradient)) > 0.999


@pytest.mark.slow
def test_every_kernel_compiles_for_a100_and_h100_within_shared_memory():
    result = command([sys.executable, "-m", "utils.gpu_kernels", "compile"], env={"TRITON_INTERPRET": "0"}, cwd=ROOT)
    assert result.returncode == 0, result.stderr[-3000:]
    found = json.loads(result.stdout)
    sources = "".join(path.read_text() for path in (ROOT / "alphafold_paddle/ops/gpu").glob("*.py"))
    for target in ("sm_80", "sm_90"):
        assert len(found[target]) == sources.count(" device.launch(") + 1  # the gate's two share a call
        assert max(found[target].values()) <= 99 * 1024  # what the least of these cards has


def test_the_kernels_import_no_framework():
    script = "import sys, utils.gpu_kernels.cases; print({'paddle', 'torch'} & set(sys.modules))"
    assert command([sys.executable, "-c", script], cwd=ROOT).stdout == "set()\n"
