"""A user's Python function as a trainer."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TextIO

from cbs_jax.results.run import digest
from cbs_jax.trainers.external.interface import Failure, Trial

Train = Callable[[Trial], Iterable[tuple[Any, Any]]]


class Function:
    """Meets the protocol `UserTrainer`."""

    knows_budget = True

    def __init__(self, train: Train) -> None:
        self._train = train
        self._inner = train.func if isinstance(train, functools.partial) else train
        self.name = getattr(self._inner, "__name__", type(self._inner).__name__)

    def identity(self) -> dict[str, str]:
        """The digest is of its source, and of the numbers and text that were bound to it."""
        source, bound = "", [*getattr(self._train, "args", ())]
        bound += getattr(self._train, "keywords", {}).values()
        with contextlib.suppress(OSError, TypeError, ValueError):  # As for one typed at a prompt.
            bound += (
                cell.cell_contents for cell in getattr(self._inner, "__closure__", None) or ()
            )
            source = inspect.getsource(self._inner)
        plain = [value for value in bound if type(value) in (int, float, str)]
        return {"text": self.name, "code": digest([source, plain])}

    def training(self, trial: Trial) -> "Call":
        return Call(self._train, trial)


class Call(NamedTuple):
    """Meets the protocol `Training`."""

    train: Train
    trial: Trial

    def reports(self, log: TextIO) -> Generator[tuple[Any, Any], None, None]:
        try:
            yield from self.train(self.trial)
        except (Exception, SystemExit) as error:
            traceback.print_exc(file=log)
            raise Failure(f"raised {type(error).__name__}") from None

    def end(self, grace: float) -> None:
        """A function cannot be interrupted, so it ends when it next yields."""
