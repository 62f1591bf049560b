"""The states of unfinished runs: in memory while they are paused, and as checkpoints."""

import fnmatch
import threading
import time
from typing import Any

from cbs_jax import hosts
from cbs_jax.store.checkpoints import Checkpoints, State

# Paused states that take more memory than this are moved to checkpoints.
PAUSED_BYTES = 2**31


class StateStore:
    """Every process of a scan calls these methods together, and the first one writes."""

    def __init__(self, checkpoints: Checkpoints | None, interval: float) -> None:
        """Runs pause often, so paused states are saved only every `interval` seconds."""
        self._checkpoints = checkpoints
        self._interval = interval
        self._paused: dict[str, State] = {}
        self._unsaved: set[str] = set()
        self._saved = time.monotonic()
        self._lock = threading.Lock()

    def has(self, name: str) -> bool:
        checkpoints = self._checkpoints
        return name in self._paused or bool(
            checkpoints and hosts.decide(lambda: checkpoints.has(name))
        )

    def load(self, name: str, like: State, *, keep: bool = False) -> State | None:
        """The state under `name`, if there is one. A paused one is forgotten, unless `keep`."""
        if name in self._paused:
            state = _moved(self._paused[name], to_host=False)
            if not keep:
                self._unsaved.discard(name)
                del self._paused[name]
            return state
        with self._lock:
            checkpoints = self._checkpoints
            return checkpoints.load(name, like) if checkpoints else None

    def pause(self, name: str, state: State) -> None:
        self._paused[name] = _moved(state, to_host=True)
        self._unsaved.add(name)

    def copy(self, name: str, new_name: str) -> None:
        """Keeps the state of a run that has just paused under a second name too."""
        if name in self._paused:
            self.pause(new_name, self._paused[name])

    def save(self, name: str, state: State, *, last: bool = False) -> None:
        with self._lock:
            if checkpoints := self._checkpoints:
                checkpoints.save(name, state, last=last)

    def save_paused(self, *, if_due: bool = False) -> None:
        """Saves the paused states; `if_due`, only once it is time or they take too much memory."""
        held = sum(x.nbytes for state in self._paused.values() for x in state.values())
        due = time.monotonic() > self._saved + self._interval or held > PAUSED_BYTES
        if self._checkpoints and hosts.decide(lambda: due or not if_due):
            for name in sorted(self._unsaved):
                self.save(name, _moved(self._paused[name], to_host=False))
            self._unsaved = set()
            self._saved = time.monotonic()
            self._paused = {} if held > PAUSED_BYTES else self._paused

    def drop(self, pattern: str) -> None:
        """Forgets the states whose names match a glob. A run that is wanted again starts over."""
        for name in fnmatch.filter(list(self._paused), pattern):
            del self._paused[name]
            self._unsaved.discard(name)
        if self._checkpoints and hosts.is_leader():
            self._checkpoints.drop(pattern)

    def check_shared(self) -> None:
        """Raises unless every process could save its own shards of a state."""
        if self._checkpoints and hosts.count() > 1:
            self._checkpoints.check_shared()

    def close(self) -> None:
        """Ends all writing, even by a worker that outlives its scan."""
        with self._lock:
            self._checkpoints = None


def _moved(state: State, *, to_host: bool) -> State:
    """Many runs may be paused at once, so their shards must not wait on the devices."""
    import jax  # Only training may import JAX.

    def moved(array: jax.Array) -> Any:
        kind = "pinned_host" if to_host else jax.local_devices()[0].default_memory().kind
        return jax.device_put(array, array.sharding.with_memory_kind(kind))

    return {key: moved(x) if hosts.is_sharded(x) else x for key, x in state.items()}
