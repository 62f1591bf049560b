import numpy as np
import pytest

from cbs_jax.engine.plan import LAYOUTS, MAX_WIDTHS, SIMILAR, make_plan


@pytest.mark.parametrize("seed", range(40))
def test_every_run_gets_one_lane_that_fits_it(seed):
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(0, 10, rng.integers(1, 60))).astype(int).tolist()
    paddable, layout = bool(seed % 2), LAYOUTS[seed % 3]
    plan = make_plan(sizes, paddable=paddable, short_batches=False, on_cpu=seed < 20, layout=layout)
    assert sorted(run for group in plan.groups for run in group.runs) == list(range(len(sizes)))
    for shape, width, runs in plan.groups:
        assert len(runs) <= shape.lanes
        assert width in shape.widths
        assert paddable or not width.padded
        for size in (sizes[run] for run in runs):
            assert size <= width.size <= SIMILAR * size if width.padded else size == width.size
    if plan.layout == "fused":
        (shape,) = plan.shapes
        assert not paddable or len(shape.widths) <= MAX_WIDTHS
    assert layout in ("auto", plan.layout)


@pytest.mark.parametrize(("layout", "on_cpu"), [("fused", True), ("auto", False)])
def test_lanes_span_batch_sizes(layout, on_cpu):
    plan = make_plan([8, 16, 32], paddable=True, short_batches=False, on_cpu=on_cpu, layout=layout)
    assert [group.runs for group in plan.groups] == [(0, 1, 2)]
    assert "one compiled program" in str(plan)
