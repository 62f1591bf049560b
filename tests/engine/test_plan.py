import collections

import numpy as np
import pytest

from cbs_jax.core.options import LAYOUTS
from cbs_jax.trainers.compiled.plan import MAX_WIDTHS, SIMILAR, Costs, make_plan


def device(launch, example, vmap_penalty=1.0):
    """The timings of a device that takes `launch` a step, and `example` for each example."""
    widths = [4, 256]
    alone = [launch + example * width for width in widths]
    return Costs(widths, 8, alone, [launch + vmap_penalty * example * 8 * w for w in widths])


@pytest.mark.parametrize("seed", range(42))
def test_every_run_gets_one_lane_that_fits_it(seed):
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(0, 10, rng.integers(1, 40))).astype(int).tolist()
    paddable, layout = bool(seed % 2), LAYOUTS[seed % 3]
    costs = device(1.0, 10 ** rng.uniform(-4, 0)) if seed >= 18 else None
    plan = make_plan(sizes, paddable=paddable, short_batches=False, layout=layout, costs=costs)
    assert sorted(run for group in plan.groups for run in group.runs) == list(range(len(sizes)))
    for shape, width, runs in plan.groups:
        assert len(runs) <= shape.lanes
        assert width in shape.widths
        assert paddable or not width.padded
        for size in (sizes[run] for run in runs):
            assert size <= width.size if width.padded else size == width.size
            assert costs or width.size <= SIMILAR * size
    if plan.layout == "fused":
        (shape,) = plan.shapes
        assert not paddable or len(shape.widths) <= MAX_WIDTHS
    assert layout in ("auto", plan.layout)
    assert layout != "auto" or len(plan.shapes) <= 2


def test_fused_lanes_span_batch_sizes():
    plan = make_plan([8, 16, 32], paddable=True, short_batches=False, layout="fused")
    assert [group.runs for group in plan.groups] == [(0, 1, 2)]
    assert "one compiled program" in str(plan)


def test_costs_reproduce_a_linear_device_away_from_the_samples():
    assert device(2.0, 0.01).seconds(1000, 30) == pytest.approx(2 + 0.01 * 1000 * 30)


def test_timings_decide_the_groups():
    sizes = [2**power for power in range(2, 15)] * 3

    def lanes(costs):
        plan = make_plan(sizes, paddable=True, short_batches=False, costs=costs)
        return {sizes[run]: group.shape.lanes for group in plan.groups for run in group.runs}

    # Where lanes are free the slowest runs all go together; where they are dear none does.
    assert lanes(device(1.0, 1e-6))[4] >= 12
    assert collections.Counter(lanes(device(1e-3, 1.0, vmap_penalty=2)).values()) == {1: 13}
    mixed = lanes(device(1.0, 5e-3, vmap_penalty=3))
    assert (mixed[4] > 1, mixed[2**14]) == (True, 1)


def test_lanes_that_run_alone_are_not_called_fused():
    plan = make_plan([8, 16, 32], paddable=True, short_batches=False)
    assert str(plan).startswith("auto: one compiled program, one run a call")


def test_checks_count_against_lanes(monkeypatch):
    def most_lanes():
        sizes, costs = [64] * 12, device(1.0, 0.01)
        return make_plan(sizes, paddable=True, short_batches=False, costs=costs).shapes[0].lanes

    counted = most_lanes()
    monkeypatch.setattr("cbs_jax.trainers.compiled.plan.EVAL_COST", 0)
    assert 1 < counted < most_lanes()


@pytest.mark.parametrize("seed", range(10))
def test_sizes_share_a_microbatch_only_if_it_pads_them_little(seed):
    sizes = [32, 64, 96, *np.random.default_rng(seed).integers(1, 2000, 12).tolist()]
    plan = make_plan(sizes, paddable=True, short_batches=False, shared_microbatch=32)
    width_of = {sizes[run]: group.width for group in plan.groups for run in group.runs}
    assert width_of[32] == width_of[64] == width_of[96]
    for size, width in width_of.items():
        computed = -(-size // width.microbatch) * width.microbatch
        assert size <= min(computed, width.size)
        assert computed <= size * 17 / 16
