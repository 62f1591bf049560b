"""A batch size that changes as training goes on. Nothing here needs JAX."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cbs_jax.errors import InputError, check_count, check_local, check_number
from cbs_jax.text import align

MAX_STAGES, _MAX_FILE_BYTES = 1000, 2**20
_MOST_EXAMPLES, _LARGEST_BATCH = 2**53, 2**31 - 1
_STAGE_TEXT = re.compile(r"([^:]+):([^x]+)(?:x(.+))?")


class Stage(NamedTuple):
    """From so many `examples` on, batches have this size and updates are multiplied by a factor."""

    examples: int
    batch_size: int
    rate_factor: float = 1.0


class Ramp:
    """A batch size for each stage of a run. It goes wherever `scan` takes a batch size.

    A step has the size of the last stage whose examples have all been seen before it. Print a ramp
    for the step, the examples and the tokens at which each stage begins.

    Args:
      stages: From the examples at which each stage begins, 0 first, to its batch size, or to a pair
        of that and a factor for the learning rate. Another ramp's `stages`, the list that JSON
        holds and a flag's text, such as `0:8/20000:16x1.5`, are accepted too.
      tokens_per_example: Only for the printed table.
      learning_rate: The rate that the factors go with, if they were found for one.

    Examples:
      >>> print(cbs.Ramp({0: 8, 20_000: 16, 60_000: (64, 1.5)}, tokens_per_example=100))
      from step  from example  from token  batch size  batch tokens  rate factor
              0             0           0           8           800            1
           2500         20000     2000000          16          1600            1
           5000         60000     6000000          64          6400          1.5
    """

    def __init__(
        self,
        stages: Mapping[Any, int | tuple[int, float]] | Iterable[Any] | str,
        *,
        tokens_per_example: int | None = None,
        learning_rate: float | None = None,
    ) -> None:
        self._stages = _checked(stages)
        if tokens_per_example is not None:
            tokens_per_example = check_count("tokens_per_example", tokens_per_example)
        if learning_rate is not None:
            learning_rate = check_number("a ramp's learning_rate", learning_rate, above=0)
        self.tokens_per_example, self.learning_rate = tokens_per_example, learning_rate
        self._by_step = _by_first_step(self._stages)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Each stage's `examples`, `batch_size` and `rate_factor`, as they were given."""
        return self._stages

    @property
    def by_step(self) -> dict[int, Stage]:
        """The stages by the steps taken before each, with the examples in those steps."""
        return dict(self._by_step)

    def examples_at(self, steps: Any) -> Any:
        """The examples in so many steps. For an array, under `jit` too, they are floats.

        Examples:
          >>> cbs.Ramp({0: 8, 80: 16}).examples_at(11)
          96
        """
        steps, total, before = steps if isinstance(steps, int) else steps * 1.0, 0, 0
        for first, stage in self._by_step.items():
            start = first if isinstance(steps, int) else float(first)
            total += (stage.batch_size - before) * (steps - start) * (steps > start)
            before = stage.batch_size
        return total

    def steps_within(self, examples: int) -> int:
        """The most steps that so many examples pay for.

        Examples:
          >>> cbs.Ramp({0: 8, 80: 16}).steps_within(100)
          11
        """
        first, stage = max(x for x in self._by_step.items() if x[1].examples <= max(examples, 0))
        return first + int(max(examples, 0) - stage.examples) // stage.batch_size

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON."""
        check_local(path).write_text(json.dumps(as_document(self), indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Ramp":
        """Reads what `save` wrote, or a bare list of stages."""
        try:
            with check_local(path).open("rb") as file:
                if len(content := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                    raise InputError("it is over the limit of 1 MiB")
            document = json.loads(content)
            if not (isinstance(document, dict) and "ramp" in document):
                document = {"ramp": document}
            about = {name: document.get(name) for name in ("tokens_per_example", "learning_rate")}
            return cls(document["ramp"], **about)
        except OSError as error:
            raise InputError(f"cannot read the ramp {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a ramp in JSON: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ramp) and self._stages == other._stages

    def __hash__(self) -> int:
        return hash(self._stages)

    def __repr__(self) -> str:
        given = {start: (size, x) if x != 1 else size for start, size, x in self._stages}
        return f"Ramp({given})"

    def __str__(self) -> str:
        return align(rows := as_rows(self), right=range(len(rows[0])))


def first_size(size: int | Ramp) -> int:
    """The batch size that a run starts with."""
    return size.stages[0].batch_size if isinstance(size, Ramp) else size


def steps_within(size: int | Ramp, examples: int) -> int:
    """The most steps that so many examples pay for, at a constant size or along a ramp."""
    return size.steps_within(examples) if isinstance(size, Ramp) else examples // size


def stage_steps(ramp: Ramp, steps: int) -> dict[Stage, int]:
    """How many of a run's steps each stage has."""
    begun = {first: stage for first, stage in ramp.by_step.items() if first < steps}
    spans = itertools.pairwise([*begun, steps])
    return {begun[first]: end - first for first, end in spans}


def as_list(ramp: Ramp) -> list[dict[str, Any]]:
    """A ramp as JSON data."""
    return [stage._asdict() for stage in ramp.stages]


def as_document(ramp: Ramp) -> dict[str, Any]:
    """What a ramp's file holds."""
    return {
        "learning_rate": ramp.learning_rate,
        "ramp": as_list(ramp),
        "tokens_per_example": ramp.tokens_per_example,
    }


def as_rows(ramp: Ramp) -> list[list[str]]:
    """A header, and a row for each stage. Its numbers have no commas, so they can be pasted."""
    length = ramp.tokens_per_example or 0
    header = ["from step", "from example", "from token", "batch size", "batch tokens"]
    rows = [[*header, "rate factor"]] + [
        [*map(str, (step, start, start * length, size, size * length)), f"{factor:.6g}"]
        for step, (start, size, factor) in ramp.by_step.items()
    ]
    return rows if length else [[row[i] for i in (0, 1, 3, 5)] for row in rows]


def as_text(ramp: Ramp) -> str:
    """A ramp as a flag spells it, such as `0:8/20000:16x1.5`."""
    return "/".join(f"{start}:{b}" + f"x{x:.10g}" * (x != 1) for start, b, x in ramp.stages)


def _parsed(text: str) -> list[tuple[Any, ...]]:
    stages = [_STAGE_TEXT.fullmatch(part.strip()) for part in text.split("/")]
    if not all(stages):
        raise InputError(f"{text!r} is not a ramp; write one as 0:8/20000:16x1.5")
    return [tuple(map(_number, stage.groups("1"))) for stage in stages if stage]


def _number(value: Any) -> Any:
    """Text as the number that it spells. Anything else is left for the checks to name."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _checked(given: Any) -> tuple[Stage, ...]:
    if isinstance(given, str):
        given = _parsed(given)
    try:
        first = list(itertools.islice(given, MAX_STAGES + 1))
        if isinstance(given, Mapping):
            first = [(_number(x), *_as_tuple(given[x])) for x in first]
        stages = [Stage(*x) if isinstance(x, tuple) else Stage(**x) for x in first]
    except TypeError:
        raise InputError(
            "a ramp maps examples to a batch size, or to a size and a rate factor, as in "
            '{"0": 8, "20000": [16, 1.5]}; or it lists stages with examples, batch_size and '
            "rate_factor"
        ) from None
    if len(stages) > MAX_STAGES:
        raise InputError(f"a ramp may have {MAX_STAGES:,} stages; give fewer")
    checked = sorted(
        Stage(
            0 if start == 0 else check_count("a stage's examples", start, _MOST_EXAMPLES),
            check_count("a stage's batch size", size, _LARGEST_BATCH),
            check_number("a stage's rate factor", factor, above=0),
        )
        for start, size, factor in stages
    )
    starts = [stage.examples for stage in checked]
    if starts[:1] != [0] or len(set(starts)) < len(starts):
        raise InputError(
            "a ramp's first stage must begin at 0 examples, and each other later, as in 0:8/500:16"
        )
    return tuple(checked)


def _by_first_step(stages: tuple[Stage, ...]) -> dict[int, Stage]:
    """Moves each stage up to the end of a batch. One that a batch steps over is left out."""
    found, step, last = {0: stages[0]}, 0, stages[0]
    for stage in stages[1:]:
        steps = max(-((last.examples - stage.examples) // last.batch_size), 0)
        step, last = step + steps, stage._replace(examples=last.examples + steps * last.batch_size)
        found[step] = last
    return found
