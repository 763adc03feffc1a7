"""Whole steps on the Triton kernels, in the interpreter."""

import json

import pytest
from models import cosine, flat
from runs import settings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.mark.parametrize(("precision", "mode", "least"), [("fp16", [], 0.999), ("bf16", ["--graphs"], 0.99)])
def test_training_on_the_triton_kernels_follows_the_cpu(precision, mode, least, train):
    sizes = settings(data__eval__max_msa_clusters=4, data__common__max_extra_msa=2, data__eval__max_templates=1)
    sizes += settings(train__crop_size=5, model__num_recycle=0, model__heads__structure_module__num_layer=2)
    sizes += settings(model__heads__structure_module__structural_violation_loss_weight=0, train__optimizer__lr=1e-3)
    more = [
        *sizes,
        "--precision",
        precision,
        "--amp_level",
        "O2",
        "--train_step",
        2,
        *settings(train__loss_scale__initial=16),
    ]
    ours, twin = train("gpu", *more, "--kernels", "fused", *mode), train("cpu", *more, "--device", "cpu")
    assert json.loads((ours.folder / "runs.jsonl").read_text())["execution"]["kernels"] == "Triton"
    assert [state["updates"] for state in ours.states()] == [1, 2]
    for step, expected in zip(ours.steps, twin.steps, strict=True):
        assert step["loss"] == pytest.approx(expected["loss"], rel=5e-3)
    assert cosine(flat(ours.gradient), flat(twin.gradient)) > least
