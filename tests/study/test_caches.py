import operator
import os
import signal

import jax
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.engine.gradient import Width
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled import caches, executables
from cbs_jax.trainers.compiled.caches import compile_cached
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.plan import ProgramShape
from cbs_jax.trainers.compiled.program import LoopProgram
from tests.problems import fingerprint, images, regression


@pytest.fixture
def hits():
    events = []

    def listen(event, **_):
        if event.endswith("/cache_hits"):
            events.append(event)

    jax.monitoring.register_event_listener(listen)
    yield events
    jax.monitoring.unregister_event_listener(listen)


def scan(**options):
    return cbs.scan(regression(), "sgd", batch_sizes=[8], target=0.1, statistics=False, **options)


def test_a_repeated_scan_loads_its_programs_and_leaves_jax_as_it_was(tmp_path, monkeypatch, hits):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = scan()
    assert not hits
    again = scan()
    assert len(hits) == 2
    assert fingerprint(again) == fingerprint(first)
    assert again.settings["plan"]["memory"] == first.settings["plan"]["memory"] > 0
    assert jax.config.jax_compilation_cache_dir is None


def test_a_scan_needs_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert compile_cached(lambda: jax.config.jax_compilation_cache_dir, operator.call) is None


def test_a_scan_can_leave_the_cache_and_the_signals_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delattr(signal, "signal")
    assert scan(cache=False, handle_signals=False).finished
    assert not list(tmp_path.iterdir())


def test_a_damaged_entry_is_replaced_without_a_warning(tmp_path, monkeypatch, hits, recwarn):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def compile_once():
        return compile_cached(jax.jit(lambda x: x + 1).lower(1.0).compile, operator.call)(1.0)

    compile_once()
    (entry,) = tmp_path.glob("cbs_jax/programs/*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert [compile_once() for _ in range(3)] == [2] * 3
    assert (len(hits), recwarn.list) == (1, [])


IMAGES = images()


def built_in(problem=None, optimizer="adam", **options):
    problem = problem or cbs.Problem.from_flax(cbs.make_model("mlp", hidden=[4]), data=IMAGES)
    options = {"batch_sizes": [4], "target": 0.1, "max_steps": 5, "statistics": False} | options
    return cbs.scan(problem, optimizer, timing=False, **options)


def test_a_built_in_models_program_is_not_traced_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    other = {"seeds": [3], "learning_rates": 0.02, "max_steps": 7}
    expected = fingerprint(built_in(cache=False, **other))
    built_in()
    monkeypatch.setattr(LoopProgram, "lower", pytest.fail)
    assert fingerprint(built_in(**other)) == expected


def test_a_damaged_executable_is_replaced_and_old_ones_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = built_in()
    (file,) = tmp_path.glob("cbs_jax/executables/*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    (old := file.with_name("old")).write_bytes(content)
    os.utime(old, (0, 0))
    monkeypatch.setattr(caches, "PROGRAM_BYTES", 1.5 * len(content))
    assert fingerprint(built_in()) == fingerprint(first)
    assert list(file.parent.iterdir()) == [file]
    assert executables.load(file)


def file_of(model=None, data=IMAGES, given=None, width=(4, False), **options):
    model = model or cbs.make_model("mlp")
    problem = cbs.Problem.from_flax(model, data=data, eval_data=data, **given or {})
    options = {"optimizers": "adam", "batch_sizes": [4], "target": 0.1} | options
    design = make_design(problem, make_options(problem.num_examples, **options))
    return executables.file_for(design, ProgramShape((Width(*width),), 1))


def test_whatever_changes_a_program_changes_its_file():
    changes = [
        {},
        {"model": cbs.make_model("mlp", hidden=[5])},
        {"data": jax.tree.map(lambda x: x[1:], IMAGES)},
        {"data": (IMAGES[0].astype("float16"), IMAGES[1])},
        {"width": (4, True)},
        {"width": (4, True, 2)},
        {"optimizers": "adam(b2=0.9)"},
        {"optimizers": "adam(schedule=cosine)"},
        {"optimizers": "adam,sgd"},
        {"optimizers": "sgd,adam"},
        {"target": 0.1000001},
        {"stopping_rule": "validation"},
        {"eval_examples": 5},
        {"sampling": "independent"},
        {"statistics": False},
        {"precision": "bfloat16"},
    ]
    files = [file_of(**change) for change in changes]
    with jax.threefry_partitionable(False):
        files.append(file_of())
    assert None not in files
    assert len(set(files)) == len(files)
    assert file_of(width=(4, True, 2)) == file_of(width=(8, True, 4))


def test_a_users_code_is_always_traced():
    class Mine(type(cbs.make_model("mlp"))):
        pass

    assert file_of(Mine()) is None
    assert file_of(given={"loss": lambda logits, _: logits.sum(1)}) is None
    assert file_of(given={"augment": lambda key, example: example}) is None
    assert file_of(optimizers={"adam": optax.adam}, learning_rates=0.1) is None
