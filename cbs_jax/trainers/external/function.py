"""A user's Python function as a trainer."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TextIO

from cbs_jax.results.run import digest
from cbs_jax.trainers.external.interface import START, Failure, Trial

Train = Callable[[Trial], Iterable[tuple[Any, Any]]]


class Function:
    """Meets the protocol `UserTrainer`."""

    knows_budget = True

    def __init__(self, train: Train) -> None:
        self._train = train
        self._inner = train.func if isinstance(train, functools.partial) else train
        self.name = getattr(self._inner, "__name__", type(self._inner).__name__)

    def identity(self) -> dict[str, str]:
        """The digest is of its source, and of the constants that were bound to it."""
        train, source = self._train, ""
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
        return {"text": self.name, "code": digest([source, constants])}

    def training(self, trial: Trial) -> "Call":
        return Call(self._train, trial)


class Call(NamedTuple):
    """Meets the protocol `Training`."""

    train: Train
    trial: Trial

    def reports(self, log: TextIO) -> Generator[tuple[Any, Any], None, None]:
        print(f"{START}{self.trial}", file=log)
        try:
            if isinstance(reports := self.train(self.trial), Iterable):
                return (yield from reports)
        except (Exception, SystemExit) as error:
            traceback.print_exc(file=log)
            raise Failure(f"raised {type(error).__name__}") from None
        raise Failure(f"returned {reports!r:.80}, where it should yield each step and loss")

    def end(self, grace: float) -> None:
        """A function cannot be interrupted, so it ends when it next yields."""
