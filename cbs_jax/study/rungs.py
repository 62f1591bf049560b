"""A family of models, and the rungs of a ladder that are made of them."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbs_jax import hosts
from cbs_jax.analysis.laws import allotting
from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES
from cbs_jax.core.answer import Question
from cbs_jax.core.option_types import as_list
from cbs_jax.core.options import OPTIONS, Options
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.sweep import MAX_SWEEPS, Scale
from cbs_jax.errors import InputError, blaming, check_count, option
from cbs_jax.study import checking
from cbs_jax.study.search import Search
from cbs_jax.trainers.external.command import Command, fill, split

Family = Callable[[int], Any]
# A rung leaves out the batch sizes that would give it fewer steps than this.
FEWEST_STEPS = 10
# Without a list, it offers the sizes within this factor of a guess. A queue tries them all over.
_REACH, _REACH_OF_A_QUEUE = 48, 16
# A probe learns the size of a user's own model, from one run of so many steps.
_PROBE_STEPS = 20


class Rung(NamedTuple):
    """One model on one budget, with the options of its search.

    Attributes:
        scale: For a user's own trainer, it has no parameters until a run has reported them.
        problem: A `Problem`, a user's function, or None for a command.
        most_runs: For all its series together, if there is a limit.
        is_probe: Whether it only learns the model's parameters and the tokens of an example.
    """

    scale: Scale
    size: int
    problem: Any
    options: Options
    most_runs: int | None = None
    is_probe: bool = False


class Models:
    """A family of models, with the options that all their searches share.

    Attributes:
        parameters: By size, those of a `Problem`. A user's own trainer has none here.
        length: The tokens of a `Problem`'s examples.
        batch_sizes: All that any rung may have.
    """

    def __init__(
        self, family: Family | None, sizes: Sequence[int], given: dict[str, Any], out: Path | None
    ) -> None:
        self.sizes, self._out = sizes, out
        self._command = _command(family, given.get("command"), sizes)
        self._problems = {size: None if self._command else _problem(family, size) for size in sizes}
        lengths = {getattr(x, "tokens_per_example", None) for x in self._problems.values()}
        if len(lengths) > 1:
            raise InputError("the models of a ladder must have the same tokens_per_example")
        self.length: int | None = lengths.pop()
        self.parameters = {size: _parameters(x) for size, x in self._problems.items()}
        self.examples = min(
            getattr(x, "num_examples", 0) or math.inf for x in self._problems.values()
        )
        self._has_sizes = given.get("batch_sizes") is not None
        self.batch_sizes = self._checked_sizes(given.get("batch_sizes"))
        if out and given.get("lr_scaling") is None:  # Added rungs keep to the rule of the others.
            rules = hosts.decide(
                lambda: [checking.rule_of_folder(x) for x in sorted(out.glob("size-*"))]
            )
            kept: dict[str, Any] = next(filter(None, rules), {})
            given = given | {name: x for name, x in kept.items() if given.get(name) is None}
        self.given = given

    def parameters_for(self, question: Question) -> dict[int, float]:
        """With a guess for a user's own: its largest is the run's, and they grow as the square."""
        whole, largest = question.parameters or 1, max(self.sizes)
        return {x: known or whole * (x / largest) ** 2 for x, known in self.parameters.items()}

    def length_for(self, question: Question) -> int:
        """How much of the larger run's data one example is, as far as that is known."""
        return (self.length or 1) if question.tokens else 1

    def rung(self, size: int, examples: int) -> Rung:
        """Unless the user has listed the batch sizes, they lie around a guess."""
        sizes = [x for x in self.batch_sizes if x * FEWEST_STEPS <= examples]
        if len(sizes) < FEWEST_SIZES:
            raise InputError(
                f"a rung needs {FEWEST_SIZES} batch sizes that take {FEWEST_STEPS} steps or more "
                f"on its {examples:,} examples; give more or smaller sizes, or larger budgets"
            )
        if not self._has_sizes:
            guess = min(max(allotting.first_size(examples), sizes[0]), sizes[-1])
            reach = _REACH_OF_A_QUEUE if self.given.get("queue") else _REACH
            sizes = [x for x in sizes if guess / reach <= x <= guess * reach]
        return self._rung(size, examples, sizes)

    def probe(self, size: int) -> Rung:
        smallest = self.batch_sizes[0]
        rung = self._rung(size, _PROBE_STEPS * smallest, [smallest])
        return rung._replace(most_runs=1, is_probe=True)

    def count_series(self, rung: Rung) -> int:
        """The optimizers, settings and held rates for which a rung makes a search each."""
        options = rung.options
        if self.parameters[rung.size] is None:
            grid = (options.hyperparameters or {}).values()
            rates = 1 if options.lr_scaling == "tuned" else len(options.learning_rates)
            return rates * math.prod(len(as_list(values)) for values in grid)
        from cbs_jax.engine.task import parameter_shapes
        from cbs_jax.trainers.compiled.optimizers import specs_for

        specs = specs_for(options, parameter_shapes(rung.problem)[0], rung.problem.num_examples)
        return sum(1 if spec.is_tuned(options) else len(spec.rates) for spec in specs)

    def _rung(self, size: int, examples: int, batch_sizes: Sequence[int]) -> Rung:
        folder = self._out and self._out / f"size-{size}-examples-{examples}"
        own = self.given | {"batch_sizes": batch_sizes, "out": folder, "dry_run": None}
        own |= {"fixed_examples": examples, "fixed_tokens": None}
        if self._command:
            own["command"] = [fill(word, {"model_size": size}) for word in self._command]
        options = checking.checked_options(Search, self._problems[size], own)
        data = (examples * self.length, "tokens") if self.length else (examples, "examples")
        return Rung(Scale(self.parameters[size], *data), size, self._problems[size], options)

    def _checked_sizes(self, given: Any) -> list[int]:
        if given is None:
            smallest = Command(self._command).size_multiple if self._command else 1
            return [x for power in range(25) if (x := smallest << power) <= self.examples]
        sizes = OPTIONS["batch_sizes"].type.check("batch_sizes", given)
        if any(isinstance(size, Ramp) for size in sizes):
            raise InputError("a ladder chooses among constant sizes; give ramps to scan")
        return sorted({check_count("a batch size", size) for size in sizes})


def listed_rungs(models: Models, paired: bool) -> list[Rung]:
    """Those of the budgets that the user gave, the cheapest first."""
    names = [x for x in ("fixed_tokens", "fixed_examples") if models.given.get(x) is not None]
    if len(names) != 1:
        either = f"{option('fixed_tokens')} or {option('fixed_examples')}"
        raise InputError(f"give a ladder its budgets as either {either}, and not both")
    budgets = OPTIONS[names[0]].type.check(option(names[0]), models.given[names[0]])
    if paired and len(budgets) != len(models.sizes):
        raise InputError(f"{option('paired')} needs as many different budgets as model sizes")
    pairs = [*(zip if paired else itertools.product)(models.sizes, budgets)]
    if len(pairs) > MAX_SWEEPS:
        raise InputError(
            f"that makes {len(pairs):,} sweeps, and the limit is {MAX_SWEEPS}; give fewer"
        )
    length = 1 if names == ["fixed_examples"] else models.length
    if not length:
        raise InputError(
            f"the length of the examples is unknown; in place of {option('fixed_tokens')} give "
            f"{option('fixed_examples')}, or give the problem its tokens_per_example"
        )
    rungs = (models.rung(size, budget // length) for size, budget in pairs)
    return sorted(rungs, key=lambda x: (x.scale.parameters or x.size) * x.scale.data)


def _command(family: Family | None, command: Any, model_sizes: Sequence[int]) -> list[str]:
    """The words of the command; none if the ladder has a family."""
    if (family is None) == (command is None):
        raise InputError(
            f"give a ladder either a function from a size to a Problem, or {option('command')}"
        )
    words = [] if command is None else split(command)
    if words and model_sizes[1:] and not any("{model_size}" in word for word in words):
        raise InputError("the command has no {model_size}; put that where it takes the value")
    return words


def _problem(family: Any, size: int) -> Any:
    """A `Problem`, or a user's function that trains."""
    if not callable(family):
        raise InputError(
            f"a ladder needs a function from a size to a Problem, not a {type(family).__name__}"
        )
    with blaming(f"making the problem of size {size}"):
        problem = family(size)
    if callable(problem):
        return problem
    from cbs_jax.problem.problem import Problem

    if not isinstance(problem, Problem):
        raise InputError(
            f"for size {size} the function gave a {type(problem).__name__}, and not a Problem or "
            "a function that trains"
        )
    return problem


def _parameters(problem: Any) -> int | None:
    if problem is None or callable(problem):
        return None
    import jax

    from cbs_jax.engine.task import parameter_shapes

    return sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(problem)[0]))
