import jax
import pytest

import cbs_jax as cbs
from tests.problems import fingerprint, regression


@pytest.fixture
def hits():
    events = []

    def listen(event, **_):
        if event.endswith("/cache_hits"):
            events.append(event)

    jax.monitoring.register_event_listener(listen)
    yield events
    jax.monitoring.unregister_event_listener(listen)


def scan():
    return cbs.scan(regression(), "sgd", batch_sizes=[8], target=0.1, statistics=False)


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
    assert scan().finished
