"""Whole steps on the Triton kernels, in the interpreter."""

import json

import pytest
from models import cosine, flat
from runs import for_the_interpreter, settings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.mark.parametrize(("precision", "mode", "least"), [("fp16", [], 0.999), ("bf16", ["--graphs"], 0.99)])
def test_training_on_the_triton_kernels_follows_the_cpu(precision, mode, least, train):
    more = [*for_the_interpreter(), "--precision", precision, "--amp_level", "O2", "--train_step", 2]
    more += settings(train__loss_scale__initial=16)
    ours, twin = train("gpu", *more, "--kernels", "fused", *mode), train("cpu", *more, "--device", "cpu")
    assert json.loads((ours.folder / "runs.jsonl").read_text())["execution"]["kernels"] == "Triton"
    assert [state["updates"] for state in ours.states()] == [1, 2]
    for step, expected in zip(ours.steps, twin.steps, strict=True):
        assert step["loss"] == pytest.approx(expected["loss"], rel=5e-3)
    assert cosine(flat(ours.gradient), flat(twin.gradient)) > least
