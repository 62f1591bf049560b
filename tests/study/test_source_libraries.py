"""The data sets of Grain, Hugging Face and tensorflow-datasets, as those libraries make them."""

import flax.linen as nn
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.data.downloads import tfds_session
from tests.problems import regression_data

X, _ = regression_data(60)
LABELS = (X[:, 0] > 0).astype(np.int64)
ROWS = [{"id": f"row {i}", "features": X[i], "label": LABELS[i]} for i in range(60)]


def final_loss(data):
    problem = cbs.Problem.from_flax(nn.Dense(2), data=data, eval_data=(X, LABELS))
    options = {"fixed_examples": 120, "statistics": False, "timing": False}
    return cbs.scan(problem, "sgd(lr=0.5)", batch_sizes=[8], **options).runs[0].final_loss


@pytest.fixture(scope="module")
def from_arrays():
    return pytest.approx(final_loss((X, LABELS)))


@pytest.mark.slow
def test_grain_of_both_kinds(from_arrays):
    import grain

    def shuffled(seed):
        return grain.MapDataset.source(ROWS).shuffle(seed).repeat().to_iter_dataset().batch(7)

    def same_order(seed):
        rows = [x["features"] for x in grain.MapDataset.source(ROWS).shuffle(seed).repeat(5)]
        return [(np.array(rows), np.array(rows)[:, 0] > 0)]

    assert final_loss(grain.MapDataset.source(ROWS)) == from_arrays
    expected = final_loss(lambda seed: [(x, y.astype(int)) for x, y in same_order(seed)])
    assert final_loss(shuffled) == pytest.approx(expected)
    with pytest.raises(cbs.InputError, match="a function from a seed"):
        final_loss(shuffled(0))
    with pytest.raises(cbs.InputError, match="if it repeats, drop that"):
        final_loss(grain.MapDataset.source(ROWS).repeat())


@pytest.mark.slow
def test_hugging_face(from_arrays):
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    assert final_loss(table) == from_arrays
    assert final_loss(table.with_format("numpy")) == from_arrays
    expected = final_loss(lambda seed: [(X, LABELS)] * 2)
    assert final_loss(lambda seed: table.repeat(2).iter(16)) == pytest.approx(expected)


@pytest.mark.slow
def test_tensorflow_datasets(from_arrays, tmp_path):
    import tensorflow_datasets as tfds

    class Rows(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            vector = tfds.features.Tensor(shape=(5,), dtype=np.float32)
            fields = {"id": tfds.features.Text(), "features": vector, "label": np.int64}
            features = tfds.features.FeaturesDict(fields)
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate(ROWS)

    with tfds_session("rows", tmp_path):  # This keeps it off the network.
        builder = Rows(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare()
    assert final_loss(builder.as_data_source(split="train")) == from_arrays


def test_grains_random_map_draws_anew_in_each_epoch():
    grain, draws = pytest.importorskip("grain"), {}

    def jitter(index, rng):
        draws.setdefault(index, set()).add(draw := rng.normal())
        return np.float32([index + draw])

    data = grain.MapDataset.range(2048).seed(0).random_map(jitter)
    problem = cbs.Problem(init=lambda key: 0.0, example_loss=lambda w, x: w * x[:, 0], data=data)
    options = {"target": -1e9, "max_epochs": 3, "statistics": False, "timing": False}
    cbs.scan(problem, "sgd(lr=1e-9)", batch_sizes=[64], **options)
    seen = set(draws.pop(5))
    for epoch in range(3):
        data.repeat()[5 + 2048 * epoch]
    assert (len(draws[5]), draws[5] <= seen) == (3, True)
