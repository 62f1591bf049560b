"""The path of a GPU or TPU, as far as a CPU can follow it."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.engine.gradient import Width
from cbs_jax.engine.task import data_of
from cbs_jax.models.plain import CNN
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.block_program import BlockProgram
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.memory import MemoryPlanner
from cbs_jax.trainers.compiled.placement import Rows
from cbs_jax.trainers.compiled.plan import ProgramShape
from cbs_jax.trainers.compiled.program import LoopProgram
from tests.problems import images, regression, regression_data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "precision", "operands"),
    [
        ("cuda", None, {("DEFAULT", "f32")}),
        ("cuda", "bfloat16", {("DEFAULT", "bf16")}),
        ("cuda", "float32", {("HIGHEST", "f32")}),
        ("tpu", None, {("HIGH", "f32")}),
    ],
)
def test_the_program_lowers(platform, precision, operands, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform.replace("cuda", "gpu"))
    problem = cbs.Problem.from_flax(CNN(3, channels=(4, 4), hidden=()), data=images())
    options = make_options(
        48, optimizers="sgd,adam", batch_sizes=[4, 8], target=0.1, precision=precision
    )
    task = dataclasses.replace(make_design(problem, options).task, statistics=precision is None)
    shape = ProgramShape((Width(8, padded=True),), lanes=4)
    parts = task, shape, Rows(jax.devices()), data_of(problem, task.rule)
    if platform == "tpu":
        traced = LoopProgram(*parts).trace()
    else:
        (traced,) = BlockProgram(*parts).trace(parts[2]).block.values()
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "feature_group_count = 4" in text
    assert not re.search("callback|infeed|outfeed", text)
    if platform == "cuda":
        assert (text.count("stablehlo.while"), "stablehlo.case" in text) == (1, False)
    found = re.findall(r"stablehlo.convolution(.*?) : \(tensor<\S*x(\w+)>", text)
    stated = [(re.search(r"precision (\w+)|$", how)[1] or "DEFAULT", x) for how, x in found]
    assert set(stated) == operands


@pytest.mark.slow
def test_a_plans_timings_come_from_the_folder_or_else_the_cache(monkeypatch, tmp_path, no_page):
    def scan(out, **options):
        options |= {"batch_sizes": [4, 16], "target": 0.01, "timing": False, "statistics": False}
        return cbs.scan(regression(), "sgd(lr=0.05)", seeds=2, out=tmp_path / out, **options)

    expected = scan("cpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    costs = scan("first", max_steps=3).settings["plan"]["costs"]
    assert min(costs["together"]) > 0
    assert scan("other", max_steps=1).settings["plan"]["costs"] == costs
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    resumed = scan("first")
    assert resumed.settings["plan"]["costs"] == costs
    assert [run.steps for run in resumed.runs] == [run.steps for run in expected.runs]


def test_a_compiler_that_runs_out_of_memory_gets_smaller_programs(monkeypatch):
    def compile(program, lowered):
        (width,) = program.shape.widths
        if program.shape.lanes * width.size // width.pieces > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")

    def planned():
        options = make_options(200, optimizers="sgd", batch_sizes=[64], target=0, seeds=4, lanes=4)
        (group, *_) = MemoryPlanner(make_design(regression(), options), 2**30).plan().groups
        return group.shape.lanes, group.width.pieces

    monkeypatch.setattr(LoopProgram, "lower", lambda program: None)
    monkeypatch.setattr(LoopProgram, "compile", compile)
    monkeypatch.setattr(LoopProgram, "bytes_needed", 0)
    room = 128
    assert planned() == (2, 1)
    room = 16
    assert planned() == (1, 4)
    room = 0
    with pytest.raises(cbs.InputError, match="more than the compiler could get"):
        planned()


def test_bfloat16_rounds_the_gradients_products_and_keeps_float32_weights():
    x, y = (part[:8] for part in regression_data())
    start = np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 2)
    problem = cbs.Problem(
        init=lambda key: jnp.asarray(start),
        loss=lambda w, batch: jnp.mean((batch[0] @ w - batch[1][:, None]) ** 2),
        data=(x, y),
    )
    options = {"batch_sizes": [8], "target": 0, "max_steps": 1, "statistics": False}
    (run,) = cbs.scan(problem, "sgd(lr=1e-4)", precision="bfloat16", **options).runs

    def rounded(array):
        return array.astype(jnp.bfloat16).astype(np.float32)

    def loss(outputs):
        return np.mean((outputs - y[:, None]) ** 2)

    trained = run.curve["batch_loss"][0]
    assert trained != pytest.approx(loss(x @ start), rel=1e-5)
    assert trained == pytest.approx(loss(rounded(x) @ rounded(start)), rel=2e-3)
    # The step is far below what bfloat16 weights could hold, and the check is in float32.
    moved = start - 1e-4 * x.T @ (x @ start - y[:, None]) / 8
    fall = loss(x @ start) - loss(x @ moved)
    assert loss(x @ start) - run.final_loss == pytest.approx(fall, rel=0.05)


def test_a_folder_keeps_to_one_precision(tmp_path, no_page):
    options = {"batch_sizes": [4], "target": 9, "statistics": False, "out": tmp_path}
    cbs.scan(regression(), "sgd", **options)
    with pytest.raises(cbs.InputError, match="its precision is tensorfloat32, not bfloat16"):
        cbs.scan(regression(), "sgd", precision="bfloat16", **options)
    with pytest.raises(cbs.InputError, match="precision"):
        cbs.scan(regression(), "sgd", precision="half", **options)
