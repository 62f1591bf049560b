"""What a trainer reports of its run: a line of JSON for each loss, or the same from a function."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# The lines that a queue's script writes before and after a run, the second with its exit code.
START_MARK, EXIT_MARK = "cbs_jax: the run starts", "cbs_jax: the run exits with"


class Failure(Exception):
    """A run gave no measurement. The message completes the sentence "The trainer …"."""


class Report(NamedTuple):
    """The loss after so many updates. A trainer may leave out everything else.

    Attributes:
        held_out: Whether the loss is that of a fixed set, and so has no noise of sampling.
        global_batch_size: The examples in an update, over all devices and accumulation.
        microbatch_size: The examples that one device takes at a time.
        learning_rate: The peak of any schedule.
        examples, tokens: Those trained on so far, by all devices.
        seconds_per_step: The usual time of an update, without evaluations and starting up.
        max_steps: The update at which the trainer means to end.
        optimizer: Its name, which keeps the runs of different ones apart.
    """

    step: int
    loss: float
    held_out: bool | None = None
    global_batch_size: int | None = None
    microbatch_size: int | None = None
    accumulation: int | None = None
    devices: int | None = None
    learning_rate: float | None = None
    parameters: int | None = None
    examples: int | None = None
    tokens: int | None = None
    seconds_per_step: float | None = None
    max_steps: int | None = None
    seed: int | None = None
    optimizer: str | None = None

    @property
    def tokens_per_example(self) -> int | None:
        """Their length, if the counts show that all examples have the same."""
        if not (self.tokens and self.examples) or self.tokens % self.examples:
            return None
        return self.tokens // self.examples


_RATES = "learning_rate", "seconds_per_step"


def fields_in(line: str) -> dict[str, Any] | None:
    """A line's JSON object, if it has a step and a loss. A launcher may put a label before it."""
    with contextlib.suppress(ValueError, RecursionError, KeyError):
        fields, _ = json.JSONDecoder().raw_decode(line, line.index('{"' if '{"' in line else "{"))
        # Strict JSON has no NaN, so some write it as text.
        if type(fields["step"]) in (int, float) and type(fields["loss"]) in (int, float, str):
            return dict(fields, loss=float(fields["loss"]))
    return None


def checked(given: Any) -> Report:
    """From a step and a loss, or from a mapping. A further field of the wrong type is unknown."""
    fields = given if isinstance(given, Mapping) else {}
    try:
        step, loss = map(float, (fields["step"], fields["loss"]) if fields else given)
    except (TypeError, ValueError, OverflowError, RuntimeError, KeyError):
        raise Failure(f"gave {given!r:.80}, and not a step and a loss") from None
    if not (step.is_integer() and 0 <= step < 2**53):
        raise Failure(f"reported step {step:g}, where a step counts all updates so far")
    others = {name: _value(name, fields[name]) for name in Report._fields[2:] if name in fields}
    return Report(int(step), loss, **others)


def _value(name: str, value: Any) -> Any:
    if name == "held_out":
        return value is True
    if name == "optimizer":
        return value if isinstance(value, str) else None
    if isinstance(value, str | bool):
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if name in _RATES:
            return number if 0 < number < math.inf else None
        if number.is_integer() and number >= (name != "seed"):
            return int(value)
    return None
