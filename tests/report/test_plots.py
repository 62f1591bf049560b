import dataclasses
import io

import matplotlib
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax import report, theory
from tests.report import scans

INPUTS = theory.Inputs(sigma2=30.0, G=1.5, M=2.0, v_star=1e-6, Dist=9.0, D=1.2, d=100)
SETTING = {"learning_rate": 1e-3, "steps": 500, "batch_size": 64, "b1": 0.9, "b2": 0.999}


def drawn(ax, name):
    """The points of the one line with this id or label."""
    (line,) = [x for x in ax.lines if name in (x.get_gid(), x.get_label()) and len(x.get_xdata())]
    points = line.get_xydata()
    return points[np.isfinite(points).all(axis=1)].T


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_steps_has_points_band_fit_and_perfect_scaling_on_log2_axes(ax):
    scan = scans.make_scan()
    assert report.plot_steps(scan, ax) is ax
    assert ax.xaxis.get_transform().base == ax.yaxis.get_transform().base == 2
    sizes, steps = drawn(ax, "adam (lr=0.01)")
    assert tuple(sizes) == scans.SIZES
    np.testing.assert_allclose(steps, 1.02 * scans.true_steps(sizes), rtol=0.005)
    grid, fitted = drawn(ax, "fit")
    # Near the pole a run is taken to be noisy, so the curve follows it less closely.
    assert fitted == pytest.approx(1.02 * scans.true_steps(grid), rel=0.15)
    assert fitted[grid > 16] == pytest.approx(1.02 * scans.true_steps(grid[grid > 16]), rel=0.02)
    np.testing.assert_allclose(np.prod(drawn(ax, "perfect scaling"), 0), min(sizes * steps))
    (band,) = [each for each in ax.collections if each.get_gid() == "seeds"]
    assert set(band.get_paths()[0].vertices[:, 1]) == {run.steps for run in scan.runs}


def test_sfo_marks_the_answers_on_the_curve(ax):
    fit = scans.make_scan().fit()
    report.plot_sfo(fit, ax)
    (group,) = fit.groups
    (size,), (examples,) = drawn(ax, "b⋆")
    assert size == group.b_star.value == pytest.approx(12, rel=0.02)
    assert examples == pytest.approx(drawn(ax, "fit")[1].min(), rel=1e-3)
    assert drawn(ax, "use")[0][0] == group.use["batch_size"]
    assert drawn(ax, "largest efficient size")[0] == group.recommended.value
    assert tuple(drawn(ax, "interval")[0]) == group.recommended.interval


def test_failed_runs_are_marked_and_not_taken_for_results(ax):
    scan = scans.mixed_scan()
    report.plot_sfo(scan, ax)
    assert list(drawn(ax, "adam (lr=0.01)")[0]) == [16, 32, 64]
    longest = max(run.sfo for run in scan.runs if run.status == "exhausted")
    assert drawn(ax, "short").tolist() == [[128], [longest]]
    assert (drawn(ax, "diverged")[0], drawn(ax, "no result")[0]) == (8, 256)
    assert ax.get_xlim()[0] < 8 < 256 < ax.get_xlim()[1]
    assert {"diverged", "no result", "fell short: needs more"} <= set(legend(ax))


def test_anyones_logs_can_be_plotted(ax):
    sizes, steps = [64, 128, 256, 512, 1024], [46000, 23000, 13282, 7000, 3840]
    report.plot_tradeoff(cbs.fit({"batch_size": sizes, "steps": steps}), ax)
    np.testing.assert_allclose(drawn(ax, "all runs"), [np.multiply(sizes, steps), steps])


@pytest.mark.parametrize(("rates", "count"), [(False, 1), (True, 8)])
def test_each_rate_is_drawn_on_request(ax, rates, count):
    report.plot_steps(scans.AWKWARD["rates"](), ax, rates=rates)
    assert sum(label.startswith("adam") for label in legend(ax)) == count
    assert "adam (lr=best)" in legend(ax)


def test_time_and_targets_show_the_fits_numbers(ax):
    fit = scans.make_scan().fit()
    (group,) = fit.groups
    assert list(drawn(report.plot_time(fit, ax), group.label)[1]) == [
        point.seconds for point in group.points
    ]
    ax.clear()
    rungs = [[rung.target, rung.b_star.value] for rung in group.looser_targets]
    assert drawn(report.plot_targets(fit, ax), group.label).T.tolist() == rungs


def test_loss_draws_the_best_rate_unless_told(ax):
    scan = scans.AWKWARD["rates"]()
    assert report.plot_loss(scan, ax).get_title() == "adam (lr=0.03)"
    ax.clear()
    report.plot_loss(scan, ax, optimizer="adam", learning_rate=0.01, against="examples")
    run = scan.runs[0]
    expected = [run.curve["steps"] * run.batch_size, run.curve["value"]]
    np.testing.assert_allclose(drawn(ax, run.run_id), expected)
    assert legend(ax) == ["b = 16", "b = 32", "b = 64", "target 0.1"]


@pytest.mark.parametrize(
    ("case", "scale", "label"),
    [
        ("mixed", "log", "training loss"),
        ("negative", "linear", "training loss"),
        ("accuracy", "linear", "training accuracy"),
    ],
)
def test_the_loss_axis_suits_the_values(ax, case, scale, label):
    scan = scans.AWKWARD[case]()
    report.plot_loss(scan, ax)
    assert (ax.get_yscale(), ax.get_ylabel()) == (scale, label)
    low, high = ax.get_ylim()
    assert low < scan.settings["options"]["target"] < high < 100


def test_statistics_and_theory_show_what_was_recorded(ax):
    scan = scans.make_scan()
    run = scan.runs[0]
    report.plot_statistic(scan, "noise_scale", ax)
    assert list(drawn(ax, run.run_id)[1]) == list(run.statistics.noise_history["noise_scale"])
    ax.clear()
    report.plot_theory(scan, ax)
    assert list(drawn(ax, "Theorem 3.1's bound")[1]) == [each.bound for each in scan.theory()]
    assert set(drawn(ax, "measured")[1]) == {0.5}


@pytest.mark.parametrize(
    ("against", "trends"), [("learning_rate", [-1, 1, 0]), ("b1", [-1, 1, -1]), ("b2", [1, -1, 0])]
)
def test_the_bounds_terms_add_up_and_move_as_the_paper_argues(ax, against, trends):
    report.plot_bound(INPUTS, ax, against=against, **SETTING)
    grid, total = drawn(ax, "bound (7)")
    expected = [theory.adam_bound(INPUTS, **SETTING | {against: value}) for value in grid]
    np.testing.assert_allclose(total, expected)
    terms = [drawn(ax, label)[1] for label in legend(ax)[1:4]]
    np.testing.assert_allclose(sum(terms), total)
    assert [np.sign(term[-1] - term[0]) for term in terms] == trends


def test_labels_reach_the_canvas_as_typed(ax):
    report.plot_steps(scans.AWKWARD["labels"](), ax)
    stream = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(stream, format="svg")
    for text in "&lt;b&gt;bold&lt;/b&gt;", "$x_1$ &amp; $\\frac{$", "=1+1", "_hidden", "Ω":
        assert text in stream.getvalue()
    assert legend(ax)[5].endswith("(lr=0.01)")
    assert len(legend(ax)[5]) < 120


def test_without_axes_a_pyplot_figure_is_made():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    assert report.plot_steps(scans.make_scan()).figure is pyplot.gcf()
    pyplot.close()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda scan: report.plot_steps("results"), "cannot show a str"),
        (lambda scan: report.plot_loss(scan, optimizer="adan"), "did you mean 'adam'"),
        (lambda scan: report.plot_loss(scan, learning_rate=3), "choose from: 0.01"),
        (lambda scan: report.plot_statistic(scan, "sigma"), "did you mean 'sigma2'"),
        (lambda scan: report.plot_bound(INPUTS, against="eps", **SETTING), "b1, b2"),
        (
            lambda scan: report.plot_bound(dataclasses.replace(INPUTS, v_star=0), **SETTING),
            "give a positive eps",
        ),
    ],
)
def test_bad_arguments_name_the_cure(call, message):
    with pytest.raises(cbs.InputError, match=message):
        call(scans.make_scan())
