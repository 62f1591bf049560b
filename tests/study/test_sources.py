"""Data sets and streams, against arrays and against a plain loop."""

import functools
import itertools
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.engine.sampling import Cursor, Sampler
from cbs_jax.problem.sources import SAMPLE_SEED
from cbs_jax.trainers.compiled import prefetch, reading
from tests.problems import assert_same, regression_data, squared_errors

X, Y = regression_data()
HELD_OUT = regression_data(50, seed=1)


class Items:
    def __init__(self, get=lambda i: (X[i], Y[i]), length=200):
        self.get, self.length, self.reads = get, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.get(index)


def stream(seed):
    """Chunks of every size up to 40, in one buffer that is written again each time."""
    rng, buffer = np.random.default_rng(seed), np.empty((40, 5))
    while True:
        rows = rng.integers(200, size=rng.integers(41))
        buffer[: len(rows)] = X[rows]
        yield buffer[: len(rows)], Y[rows]


def problem(data, eval_data=None, **options):
    parts = {"example_loss": squared_errors, "data": data, "eval_data": eval_data}
    return cbs.Problem(init=lambda key: jnp.zeros(5), **parts, **options)


def scan(data, eval_data=None, **options):
    options = {"batch_sizes": [7], "timing": False} | options
    return cbs.scan(problem(data, eval_data), "sgd(lr=0.002)", **options)


def plain_loop(seed, batch_size, steps):
    examples = ((a.copy(), b) for x, y in stream(seed) for a, b in zip(x, y, strict=True))
    w = np.zeros(5)
    for _ in range(steps):
        x, y = map(np.array, zip(*itertools.islice(examples, batch_size), strict=True))
        w -= 0.002 * x.T @ (x @ w - y) / batch_size
    return squared_errors(w, HELD_OUT).mean()


@pytest.fixture(autouse=True)
def _small_supplies(monkeypatch, no_page):
    """Short runs then cross many supplies and segments, and outrun what is kept."""
    monkeypatch.setattr(prefetch, "MOST_EXAMPLES", 150)
    monkeypatch.setattr(prefetch, "FIRST_EXAMPLES", 20)
    monkeypatch.setattr(reading, "SEGMENT_EXAMPLES", 64)
    monkeypatch.setattr(reading, "KEPT_BYTES", 10_000)


@pytest.mark.parametrize("mode", ["shuffle", "independent"])
@pytest.mark.parametrize("n", [1, 65, 2**31 - 1])
def test_the_host_chooses_the_examples_that_the_device_does(mode, n):
    sampler, count, offset = Sampler(n, mode), min(n, 60), max(n - 20, 0)
    cursor = Cursor(jnp.int32(3), jnp.int32(offset))
    expected = sampler.indices(jnp.uint32(2**32 - 5), cursor, jnp.int32(count), count)
    found = sampler.indices_on_host(2**32 - 5, 3 * n + offset, count)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sampling": "epochs", "stopping_rule": "both", "lanes": 2, "seeds": 2},
        {"eval_examples": 90, "eval_chunk": 20, "reference": "twin"},
    ],
)
def test_a_data_set_gives_the_runs_of_its_arrays(options):
    options = options | {"batch_sizes": [7, 16], "target": 0.5, "max_steps": 700}
    found = scan(Items(), **options)
    assert {run.status for run in found.runs} == {"reached"}
    assert_same(found, scan((X, Y), **options))


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, True])
def test_a_stream_trains_as_a_plain_loop_does_whatever_the_probes_take(gpu, as_gpu):
    options = {"batch_sizes": [5, 16], "seeds": [3, 4], "lanes": 3, "target": 0, "max_steps": 300}
    call = functools.partial(scan, stream, HELD_OUT, stopping_rule="validation", **options)
    for run in (as_gpu(call) if gpu else call()).runs:
        assert run.final_loss == pytest.approx(plain_loop(run.seed, run.batch_size, 300), rel=1e-4)
        assert run.sfo == 300 * run.batch_size
        assert 5 < run.statistics.sigma2 < 100


@pytest.mark.slow
def test_a_resumed_run_gets_the_same_examples(tmp_path):
    scan(stream, target=0, max_steps=130, out=tmp_path)
    resumed = scan(stream, target=0, max_steps=400, out=tmp_path)
    (found,), (expected,) = resumed.runs, scan(stream, target=0, max_steps=400).runs
    assert found.final_loss == expected.final_loss
    assert found.statistics.sigma2 == expected.statistics.sigma2
    assert "sample of 4,096 examples" in " ".join(str(cbs.load(tmp_path)).split())
    with pytest.raises(cbs.InputError, match=r"its data differs \(a stream there"):
        scan(lambda seed: stream(seed + 1), target=0, max_steps=400, out=tmp_path)


def test_runs_of_one_seed_share_what_was_read(monkeypatch):
    monkeypatch.setattr(reading, "KEPT_BYTES", 2**20)
    seeds = []
    scan(
        lambda seed: seeds.append(seed) or stream(seed),
        HELD_OUT,
        batch_sizes=[4, 8, 16],
        fixed_examples=900,
    )
    assert seeds.count(0) == 2  # The other start tells whether the stream heeds its seed.


def test_a_huge_data_set_is_read_only_as_far_as_it_is_used():
    items = Items(lambda i: (X[i % 200], Y[i % 200]), 10**9)
    with pytest.raises(cbs.InputError, match="give an eval_examples"):
        scan(items, target=0.1)
    scan(items, HELD_OUT, fixed_examples=700)
    assert items.reads < 3000


@pytest.mark.slow
def test_search_and_estimate_take_a_stream():
    options = {"batch_sizes": [2, 8, 32], "target": 0.05, "max_examples": 20_000, "timing": False}
    for call in cbs.search, cbs.estimate:
        (group,) = call(problem(stream), "sgd(lr=0.1)", **options).groups
        assert 2 <= group.recommended.value <= 32


def spoilt(fault):
    def start(seed):
        yield from ((X[:100] + (seed == SAMPLE_SEED), Y[:100]) for _ in range(7))
        yield from fault() if seed != SAMPLE_SEED else ()

    return start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (list, r"stream data \(seed 0\) ended after 700 examples"),
        (lambda: [1 / 0], r"example 700 .* failed at .*test_sources.py:\d+ with ZeroDivisionError"),
        (lambda: [(X[:, :4], Y)], r"data\[0\] has the shape \(4,\) in example 700"),
        (lambda: [(X, Y[:9])], "differ in length"),
        (lambda: [{"x": X}], "another structure"),
        (lambda: [(X, np.where(np.arange(200) == 5, np.nan, Y))], r"data\[1\] has a NaN .* 705"),
    ],
)
def test_a_stream_that_goes_wrong_keeps_the_finished_runs(fault, message, tmp_path):
    options = {"target": 0, "max_steps": 100, "statistics": False, "lanes": 2, "out": tmp_path}
    # The first run uses every example before the fault, and so is not touched by it.
    scan(spoilt(fault), batch_sizes=[7], **options)
    with pytest.raises(cbs.InputError, match=message):
        scan(spoilt(fault), batch_sizes=[7, 10], **options)
    kept = [(run.status, run.steps) for run in cbs.load(tmp_path).runs]
    assert kept == [("exhausted", 100), ("running", 70)]
    mended = scan(spoilt(lambda: [(X, Y)] * 2), batch_sizes=[7, 10], **options)
    assert [run.steps for run in mended.runs] == [100, 100]


@pytest.mark.slow
def test_a_stream_that_hangs_does_not_hold_up_a_stop():
    released = threading.Event()
    hanging = spoilt(lambda: [(X, Y)] * released.wait(60))
    try:
        result = scan(hanging, target=0, max_steps=999, statistics=False, time_limit=3)
        assert not result.finished
    finally:
        released.set()


def test_a_label_out_of_range_is_refused_wherever_it_is():
    def labelled(seed):
        yield from itertools.repeat((X, np.zeros(200, int)), 30)
        yield X, np.full(200, -100)

    classifier = cbs.Problem.from_flax(nn.Dense(2), data=labelled)
    with pytest.raises(
        cbs.InputError, match=r"example 6,000 \(seed 0\) of data has the label -100"
    ):
        cbs.scan(classifier, "sgd", batch_sizes=[100], target=0, max_steps=99, statistics=False)


SHARED = stream(0)


def seeding_numpy(seed):
    np.random.seed(seed)
    while True:
        yield np.random.normal(size=(500, 5))


def test_single_sequences_are_not_taken_for_chunks():
    with pytest.raises(cbs.InputError, match="single numbers, and not 5 tokens"):
        problem(lambda seed: iter(X), tokens_per_example=5)
    with pytest.raises(cbs.InputError, match="a stream gives chunks of several examples"):
        problem(lambda seed: iter(X), X)
    assert problem(lambda seed: [[X, Y]], (X, Y)).num_examples is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (stream(0), "give it as a function from a seed"),
        (lambda seed: SHARED, "a new iterator at each call"),
        (lambda seed: stream(None), "draw its random numbers from that seed"),
        (lambda seed: ((x, x < 99) for x, _ in stream(None)), "draw its random numbers"),
        (seeding_numpy, "with a generator of its own"),
        (lambda seed: zip(X, Y, strict=True), "a stream gives chunks"),
        (lambda seed: [], "holds no examples"),
        (lambda: [X], "calling data with a seed failed"),
        (Items(length=0), "from 1 to"),
        (Items(lambda i: "text"), "hold no numbers"),
        (Items(lambda i: X[i, : 1 + i % 2]), r"shape \(2,\) in example 1"),
        (Items(lambda i: 2**40 * i), "does not fit in its int32"),
        (Items(lambda i: i and 0.5), "does not fit in its int32"),
        (Items(length=201), "IndexError"),
    ],
)
def test_a_bad_source_is_refused_at_once(data, message):
    with pytest.raises(cbs.InputError, match=message):
        problem(data)


@pytest.mark.parametrize(
    "options", [{}, {"max_steps": 9, "max_epochs": 1}, {"max_steps": 9, "stopping_rule": "both"}]
)
def test_a_stream_has_no_epochs(options):
    with pytest.raises(cbs.InputError, match="a stream has no epochs"):
        scan(stream, target=0.1, **options)


def test_augmentation_on_the_host_may_be_random(tmp_path):
    noisy = Items(lambda i: (X[i] + 0.01 * np.random.default_rng().normal(), Y[i]))
    for steps in 5, 10:
        result = scan(noisy, target=0, max_steps=steps, statistics=False, out=tmp_path)
    assert result.runs[0].steps == 10
    assert "other values of data[0]." in " ".join(str(result).split())


@pytest.mark.slow
def test_augmentation_on_the_device_keeps_padding_and_stays_out_of_checks(tmp_path):
    def flipping(chance):
        def augment(key, example):
            return example[0], jnp.where(jax.random.bernoulli(key, chance), -1, 1) * example[1]

        return problem((X, Y), augment=augment)

    options = {"batch_sizes": [50, 100], "target": 0, "max_steps": 300, "timing": False}
    options |= {"optimizers": "sgd(lr=0.02)", "statistics": False}
    padded = cbs.scan(flipping(0.25), lanes=2, out=tmp_path, **options)
    assert_same(padded, cbs.scan(flipping(0.25), **options))
    # With a quarter of the targets flipped, each on its own, the weights are half the true ones.
    for run in padded.runs:
        assert run.final_loss == pytest.approx(np.mean((Y / 2) ** 2) / 2, rel=0.15)
    with pytest.raises(cbs.InputError, match="its augment computes something else"):
        cbs.scan(flipping(0.1), out=tmp_path, **options)
    with pytest.raises(cbs.InputError, match="must keep an example's form"):
        cbs.scan(problem((X, Y), augment=lambda key, example: example[0]), **options)


def test_a_paused_run_goes_on_from_its_own_iterator_and_a_replay_can_be_given_up():
    seeds = []
    reader = reading.StreamReader(problem(lambda seed: seeds.append(seed) or stream(seed)).data, 1)
    orders = [reading.Order(seed, False, 0, 0) for seed in range(3)]
    for start in 0, 1000:
        for order in orders:
            list(reader.for_steps(order, start, start + 1000))
    assert [seed for seed in seeds if seed < 3] == [0, 1, 2]
    assert not len(next(reader.for_steps(orders[0], 10**12, 10**12 + 1))[0])
