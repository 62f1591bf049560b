"""What a study of a `Problem` needs from JAX: its options' checks, its mesh and its trainer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import msgspec

from cbs_jax import hosts
from cbs_jax.core.options import OPTIONS, Options, Role
from cbs_jax.core.scaling import FIRST_CANDIDATES
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.errors import InputError
from cbs_jax.problem.meshes import mesh_of, on_mesh
from cbs_jax.problem.problem import Problem, model_of
from cbs_jax.study.options import make_options
from cbs_jax.study.rate_rules import rule_of_folder, with_rate_rule
from cbs_jax.trainers.compiled.optimizers import can_tune
from cbs_jax.trainers.compiled.trainer import CompiledTrainer


def checked_options(name: str, problem: Problem, given: dict[str, Any]) -> Options:
    """The options of the call `name`, which every process must have been given alike."""

    def checked(values: dict[str, Any]) -> Options:
        has_eval_data = problem.eval_data is not None
        return make_options(
            problem.num_examples, problem.tokens_per_example, has_eval_data, **values
        )

    def is_tunable() -> bool:
        tuned = checked(given | {"lr_scaling": "tuned"})
        placed = on_mesh(problem, tuned.mesh, tuned.all_sizes[-1])
        with _within_mesh(placed):
            return can_tune(tuned, parameter_shapes(placed)[0], problem.num_examples)

    kept = hosts.decide(lambda: rule_of_folder(given.get("out")))
    with hosts.failing_together():
        model_of(problem)
        options = checked(with_rate_rule(name, given, kept, is_tunable))
        if options.jobs != 1:
            raise InputError("jobs is for your own trainer; a Problem's runs share the machine")
    # The store compares the rest, which may hold functions and arrays, by their digests.
    shared = {
        key: getattr(options, key)
        for key, option in OPTIONS.items()
        if option.role is not Role.LOCAL and option.type.is_checked
    }
    hosts.check_same(shared | {"command": name, "use of out": options.out is not None})
    return options


@contextlib.contextmanager
def trainer_for(
    problem: Problem, options: Options, is_grid: bool, tuned_seeds: int, **abilities: bool
) -> Iterator[CompiledTrainer]:
    """The trainer, within its mesh. A strategy that picks runs tunes `tuned_seeds` at a time."""
    if tuned_seeds:
        # Only a tuning's candidates have each other's company, which a CPU does not gain from.
        vmapped = jax.default_backend() != "cpu" or options.layout == "fused"
        lanes = FIRST_CANDIDATES * tuned_seeds if vmapped and options.lr_scaling == "tuned" else 1
        options = msgspec.structs.replace(options, lanes=options.lanes or lanes)
    with hosts.failing_together():
        problem = on_mesh(problem, options.mesh, options.all_sizes[-1])
    with _within_mesh(problem):
        with hosts.failing_together():
            trainer = CompiledTrainer(problem, options, is_grid=is_grid, **abilities)
        yield trainer


def _within_mesh(problem: Problem) -> contextlib.AbstractContextManager[Any]:
    mesh = mesh_of(problem)
    return jax.set_mesh(mesh) if mesh else contextlib.nullcontext()
