"""A user's Python function as a trainer."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from cbs_jax.core.run import digest
from cbs_jax.logs.reports import Failure
from cbs_jax.trainers.external.hook import sitecustomize as hook
from cbs_jax.trainers.external.interface import START, Trial
from cbs_jax.trainers.external.reachable import Reach, nested_code, reach_of

Train = Callable[[Trial], Iterable[tuple[Any, Any] | Mapping[str, Any]]]
# The audit hook of each study that is running, by the thread that drives it.
_AUDITORS: dict[int, Callable[[str, tuple[Any, ...]], None]] = {}


class Function:
    """Meets the protocol `UserTrainer`."""

    knows_budget = is_python = True

    def __init__(self, train: Train) -> None:
        self._train = train
        self._inner = train.func if isinstance(train, functools.partial) else train
        self.name: str = getattr(self._inner, "__name__", type(self._inner).__name__)
        self.named_paths: list[Path] = []
        self.folders = [Path.cwd()]
        with contextlib.suppress(TypeError, OSError):
            self.folders.append(Path(inspect.getfile(self._routine)).absolute().parent)
        self.uses_budget = False
        with contextlib.suppress(TypeError, ValueError, StopIteration, AttributeError):
            trial = next(iter(inspect.signature(train).parameters))
            codes = nested_code(self._routine.__code__)
            self.uses_budget = any(_reads(code, trial, "max_steps") for code in codes)

    def identity(self) -> dict[str, str]:
        return {"text": self.name}

    def format_2_digest(self) -> str:
        train = self._train
        source = ""
        bound: dict[Any, Any] = dict(enumerate(getattr(train, "args", ())))
        bound |= getattr(train, "keywords", {})
        with contextlib.suppress(OSError, TypeError, ValueError):  # As for one typed at a prompt.
            if inspect.isfunction(self._inner):
                bound |= inspect.getclosurevars(self._inner).nonlocals
            source = inspect.getsource(
                self._inner if inspect.isroutine(self._inner) else type(self._inner)
            )
        constants = {
            name: x for name, x in bound.items() if isinstance(x, str | int | float | tuple)
        }
        return digest([source, constants])

    def reach(self) -> Reach:
        return reach_of(self._train, self.name)

    @contextlib.contextmanager
    def running(self, notes: Path) -> Iterator[None]:
        _install_audit_hook()
        hook.append_note(str(notes), hook.STARTED, "")
        driver = threading.get_ident()
        _AUDITORS[driver] = hook.auditor(functools.partial(hook.append_note, str(notes)))
        try:
            yield
        finally:
            del _AUDITORS[driver]

    def training(self, trial: Trial) -> "Call":
        return Call(self._train, trial)

    @property
    def _routine(self) -> Any:
        inner = self._inner
        return inspect.unwrap(inner if inspect.isroutine(inner) else type(inner).__call__)


def _reads(code: types.CodeType, variable: str, attribute: str) -> bool:
    """Whether `code` has the expression `variable.attribute`."""
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        # One instruction may load two variables.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        is_attribute = instruction.opname == "LOAD_ATTR" and instruction.argval == attribute
        if is_attribute and loaded == (variable,):
            return True
    return False


@functools.cache
def _install_audit_hook() -> None:
    """A hook cannot be removed, so one serves every study, and does nothing between them."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _AUDITORS and event in hook.EVENTS and threading.get_ident() not in _AUDITORS:
            for auditor in list(_AUDITORS.values()):
                auditor(event, arguments)

    sys.addaudithook(audit)


class Call(NamedTuple):
    """Meets the protocol `Training`."""

    train: Train
    trial: Trial

    def reports(self, log: TextIO) -> Generator[object, None, None]:
        print(f"{START}{self.trial}", file=log)
        try:
            reports = self.train(self.trial)
            if isinstance(reports, Iterable):
                return (yield from reports)
        except (Exception, SystemExit) as error:
            traceback.print_exc(file=log)
            raise Failure(f"raised {type(error).__name__}") from None
        raise Failure(f"returned {reports!r:.80}, where it should yield each step and loss")

    def end(self, grace: float) -> None:
        """A function cannot be interrupted, so it ends when it next yields."""
