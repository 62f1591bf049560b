import gc
import os

import jax
import pytest

from cbs_jax.cli import main

# The tests compile many small programs and run each briefly.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# XLA's older code generator, which later versions lack, takes half the time.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
# Tracing makes many objects that live on, so most collections would find nothing.
gc.set_threshold(100_000)
# `test_devices.py` runs these in processes that have several devices.
collect_ignore = [] if os.environ.get("JAX_NUM_CPU_DEVICES") else ["devices"]


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache. They share their own, which spares compilations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and returns (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def no_page(monkeypatch):
    """Spares a scan the drawing of its report."""
    monkeypatch.setattr("cbs_jax.study.running.write_page", lambda result: None)


@pytest.fixture
def optimised():
    """Compiles as shipped, for a test that spends longer training than compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def as_gpu(monkeypatch):
    """Calls a function with the programs of a GPU, run on the CPU."""

    def call(fun, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            return fun(*arguments, **options)

    return call
