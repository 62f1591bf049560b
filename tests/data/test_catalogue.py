"""`tfds:NAME` on tiny real builders. `tfds.testing.mock_data` would skip the preparing."""

import importlib.util
import io

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from cbs_jax.data import load_data

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), np.uint8)


def png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "png")
    return buffer.getvalue()


class CbsTiny(tfds.core.GeneratorBasedBuilder):
    """Image i has label i. Each config differs from the first in one way."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(
        tfds.core.BuilderConfig(name=name)
        for name in ("plain", "secret", "ragged", "untrainable", "text", "tensorflow", "beam")
    )
    url = None

    def _info(self):
        is_text = self.builder_config.name == "text"
        features = {
            "picture": tfds.features.Text() if is_text else tfds.features.Image(),
            "kind": tfds.features.ClassLabel(num_classes=9),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "kind"),
        )

    def _split_generators(self, dl_manager):
        images = np.load(dl_manager.download(self.url))
        encode = png
        splits = {"train": range(8), "validation": range(3), "test": range(2)}
        match self.builder_config.name:
            case "secret":
                splits["test"] = [-1, -1]
            case "ragged":
                images = [*images[:-1], images[-1][:3]]
            case "untrainable":
                del splits["train"]
            case "tensorflow":
                encode = np.asarray  # tfds encodes arrays with TensorFlow.
            case "beam":
                raise ModuleNotFoundError("No module named 'apache_beam'", name="apache_beam")
        return {
            name: self._generate_examples([(encode(images[i]), i) for i in labels])
            for name, labels in splits.items()
        }

    def _generate_examples(self, examples):
        for key, (picture, kind) in enumerate(examples):
            yield key, {"picture": picture, "kind": kind}


@pytest.fixture(autouse=True)
def served_images(server, monkeypatch):
    np.save(server.folder / "images.npy", IMAGES)
    monkeypatch.setattr(CbsTiny, "url", f"{server.url}/images.npy")


def test_prepares_once_and_keeps_standard_output_clean(server, capfd):
    data, again = load_data("tfds:cbs_tiny"), load_data("tfds:cbs_tiny/plain:1.0.0")
    for (images, labels), count in ((data.train, 8), (data.test, 2)):
        assert sorted(labels) == list(range(count))
        np.testing.assert_array_equal(images, IMAGES[labels], strict=True)
    np.testing.assert_equal(again.train, data.train)
    assert (data.name, data.num_classes) == ("tfds:cbs_tiny", 9)
    assert server.requests == ["/images.npy"]
    assert capfd.readouterr().out == ""


def test_validation_stands_in_for_an_unlabelled_test_split():
    assert sorted(load_data("tfds:cbs_tiny/secret").test[1]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cbs_tinny", "did you mean 'tfds:cbs_tiny'?"),
        ("", "cannot prepare"),
        ("cbs_tiny/absent", "absent not found"),
        ("cbs_tiny:9.0.0", "cannot be loaded at version 9.0.0"),
        ("cbs_tiny/ragged", "resize them"),
        ("cbs_tiny/untrainable", "no train split"),
        ("cbs_tiny/beam", "apache_beam"),
    ],
)
def test_refusals(refusal, name, expected):
    assert expected in refusal(f"tfds:{name}")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="has TensorFlow")
def test_says_when_preparing_needs_tensorflow(refusal, capfd):
    assert "cbs-jax[tensorflow]" in refusal("tfds:cbs_tiny/tensorflow")
    assert "Failed to import" not in "".join(capfd.readouterr())


def test_unsuitable_features_are_refused_before_the_download(refusal, server):
    assert "pass the arrays to a Problem" in refusal("tfds:cbs_tiny/text")
    assert not server.requests


def test_data_prepared_as_tfrecord(refusal, tmp_path):
    load_data("tfds:cbs_tiny", cache_dir=tmp_path)
    (info,) = tmp_path.rglob("dataset_info.json")
    info.write_text(info.read_text().replace('"parquet"', '"tfrecord"'))
    assert "stored as TFRecord" in refusal("tfds:cbs_tiny", cache_dir=tmp_path)


def test_a_damaged_shard(refusal, tmp_path):
    load_data("tfds:cbs_tiny", cache_dir=tmp_path)
    (shard,) = tmp_path.rglob("*-train.parquet*")
    shard.write_bytes(shard.read_bytes()[:-50])
    assert "delete that folder" in refusal("tfds:cbs_tiny", cache_dir=tmp_path)


def test_too_large_for_memory(refusal, free_memory):
    load_data("tfds:cbs_tiny")
    free_memory(100)
    assert "GB of memory" in refusal("tfds:cbs_tiny")
