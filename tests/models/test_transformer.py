"""The built-in language model, and the files that it reads."""

import bz2
import gzip
import json
import lzma
import pydoc_data.topics
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.engine.lane import TRAINING, draws_of
from cbs_jax.engine.sampling import Cursor, Sampler
from cbs_jax.models.transformer import _attend


def test_no_logit_depends_on_a_later_token_or_another_example():
    model = cbs.make_model("transformer", width=64, depth=1)
    x = np.random.default_rng(0).integers(256, size=(2, 6), dtype=np.uint8)
    changed = x.copy()
    changed[0, 3] += 1
    logits = jax.jit(lambda x: model.init_with_output(jax.random.key(0), x)[0])
    moved = np.abs(logits(changed) - logits(x)).max(-1) > 1e-6
    assert moved.tolist() == [[False] * 3 + [True] * 3, [False] * 6]


@pytest.mark.slow
def test_the_commands_final_loss_is_a_plain_loops(cli, tmp_path):
    file = tmp_path / "book.txt"
    file.write_bytes(Path(pydoc_data.topics.__file__).read_bytes()[:4000] + "é".encode() * 9)
    flags = "--model transformer --width 16 --depth 1 --context 8 --fixed-tokens 2560"
    flags += " --batch-sizes 16 --no-statistics --no-timing --json"
    code, out, err = cli("scan", "--data", file, *flags.split())
    assert code == 0, err
    run, _ = json.loads(out)["runs"]

    tokens = np.frombuffer(file.read_bytes(), np.uint8).astype(int)
    rows = np.array([tokens[first : first + 9] for first in range(0, len(tokens) - 8, 8)])
    train, test = np.split(rows, [len(rows) - len(rows) // 10])
    model = cbs.make_model("transformer", width=16, depth=1)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.005, 20))

    @jax.jit
    def loss(params, rows):
        logits = model.apply(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @jax.jit
    def step(params, state, rows):
        updates, state = optimizer.update(jax.grad(loss)(params, rows), state)
        return optax.apply_updates(params, updates), state

    key, zero = jax.random.key(0), np.int32(0)
    salt = draws_of(key, TRAINING, 16).salt
    order = Sampler(len(train), "shuffle").indices(salt, Cursor(zero, zero), np.int32(320), 320)
    params = jax.jit(model.init)(key, train[:2, :-1])
    state = optimizer.init(params)
    for batch in np.reshape(order, (20, 16)):
        params, state = step(params, state, train[batch])
    assert run["final_loss"] == pytest.approx(float(loss(params, test)), rel=1e-4)


@pytest.mark.parametrize("name", ["ids.npy", "ids.bin"])
def test_token_ids_are_mapped_and_each_is_labelled_with_the_next(tmp_path, name):
    ids, file = np.arange(300, 403, dtype=np.uint16), tmp_path / name
    np.save(file, ids) if name == "ids.npy" else ids.tofile(file)
    text = cbs.load_text(file, context=5, dtype="uint16")
    assert all(isinstance(x, np.memmap) and not x.flags.owndata for x in (*text.train, *text.test))
    assert (text.num_classes, len(text.train[0]), len(text.test[0])) == (403, 18, 2)
    inputs, labels = (np.concatenate(x).ravel() for x in zip(text.train, text.test, strict=True))
    assert (inputs.tolist(), labels.tolist()) == (ids[:100].tolist(), ids[1:101].tolist())


@pytest.mark.parametrize(
    ("name", "content", "dtype", "words"),
    [
        ("a.txt", None, None, "No such file"),
        ("a.txt", b"", None, "cannot read"),
        ("a.txt", b"short", None, "too few"),
        ("a.bin", bytes(900), None, "name the type"),
        ("a.bin", bytes(901), "uint16", "cannot read"),
        ("a.bin", bytes(900), "float32", "unknown type"),
        ("a.bin", np.arange(900, dtype=np.uint16).tobytes(), "uint32", "check their type"),
        ("a.bin", np.arange(900, dtype=np.uint32).tobytes(), "uint16", "is wider"),
        ("a.npy", b"text" * 99, None, "cannot read"),
        ("a.npy", np.ones(900), None, "one axis of integers"),
        ("a.npy", -np.arange(900), None, "check their type"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, dtype, words):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content is not None:
        np.save(tmp_path / name, content)
    with pytest.raises(cbs.InputError, match=words):
        cbs.load_text(tmp_path / name, dtype=dtype)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zlib.compress])
def test_compressed_text_is_refused_whatever_its_name(pack, tmp_path):
    text = " ".join(map(str, np.random.default_rng(0).integers(9999, size=9000))).encode()
    (tmp_path / "book.txt").write_bytes(pack(text))
    with pytest.raises(cbs.InputError, match="compressed file"):
        cbs.load_text(tmp_path / "book.txt")


def test_attention_is_jaxs_own():
    projected = np.random.default_rng(0).normal(size=(2, 5, 3 * 64)).astype(np.float32)
    heads = (x.reshape(2, 5, 2, 32) for x in np.split(projected, 3, axis=-1))
    expected = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(2, 5, 64)
    np.testing.assert_allclose(_attend(projected), expected, atol=1e-5)
