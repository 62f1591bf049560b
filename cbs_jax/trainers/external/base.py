"""What the trainers of a user's own code share, whether they drive it or ask a queue for it."""

import itertools
import math
import platform
from importlib.metadata import version
from typing import Any

from cbs_jax.core.option_types import as_list, check_run_count
from cbs_jax.core.options import OPTIONS, Options
from cbs_jax.core.run import Run, describe, plain
from cbs_jax.trainers.external.interface import Trial, UserTrainer
from cbs_jax.trainers.runs import OptimizerSettings, lay_out


class ExternalTrainer:
    """The part of the protocol `Trainer` that describes the runs, and trains none."""

    examples, can_pause, has_eval_params = None, False, False

    def __init__(self, trainer: UserTrainer, options: Options) -> None:
        self._user = trainer
        self.options = options
        grid = {name: as_list(values) for name, values in (options.hyperparameters or {}).items()}
        check_run_count(math.prod(map(len, grid.values())))
        self.optimizers = [
            OptimizerSettings(trainer.name, dict(zip(grid, x, strict=True)), options.learning_rates)
            for x in itertools.product(*grid.values())
        ]
        self.runs = [run for _, run in lay_out(self.optimizers, options, None)]
        self._given = {describe(x.name, plain(x.hyperparameters), None): x for x in self.optimizers}

    def can_branch(self, run: Run) -> bool:
        return False

    def describe(self, *, with_digests: bool) -> dict[str, Any]:
        unknown = (
            "model",
            "parameters",
            "examples",
            "shapes",
            "code",
            "data",
            "eval_data",
            "augment",
        )
        options = {name: getattr(self.options, name) for name, x in OPTIONS.items() if x.recorded}
        description = {
            "problem": dict.fromkeys(unknown) | {"trainer": self._user.identity()},
            "options": options,
            "optimizers": {name: {"kind": None, "code": []} for name in self._given},
            "annealed": [],
            "jax": {},
            "versions": {"python": platform.python_version(), "cbs-jax": version("cbs-jax")},
        }
        return dict(plain(description))

    def update_digest(self, run: Run, *, with_eval_params: bool = True) -> str | None:
        """A trainer that is told its budget may anneal over it."""
        return str(run.max_steps) if self._user.knows_budget else None

    def accumulation(self, run: Run) -> None:
        return None

    def had_varying_digest(self) -> bool:
        return False

    def seconds_a_step(self, run: Run) -> None:
        return None

    def explain_divergence(self) -> None:
        """Only the user's trainer knows."""

    def examples_to_repeat(self, run: Run) -> int:
        return run.sfo

    def close(self) -> None:
        pass

    def _trial(self, run: Run, job: int) -> Trial:
        settings = self._given[run.optimizer_name].hyperparameters
        return Trial(run.batch_size, run.learning_rate, run.seed, run.max_steps, settings, job)
