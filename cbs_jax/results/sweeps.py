"""A scan's runs as sweeps, from which a law across scales is fitted. Nothing here needs JAX."""

import dataclasses
from collections.abc import Sequence

from cbs_jax.analysis.laws.sweeps import Sweep, sweeps_of_final_losses, sweeps_of_steps
from cbs_jax.analysis.question import Question
from cbs_jax.errors import InputError
from cbs_jax.results import readings
from cbs_jax.results.reported import refined
from cbs_jax.results.run import constant
from cbs_jax.results.scan import ScanResult, has_fixed_budget
from cbs_jax.results.summary import observation_of
from cbs_jax.status import Status


def sweeps_of(result: ScanResult, question: Question) -> list[Sweep]:
    """One for each optimizer and budget. A scan with runs to go has none that can be trusted."""
    if not result.finished:
        raise InputError(f"{result.folder or 'a scan'} is unfinished; finish it, or leave it out")
    problem, options = result.settings["problem"], result.settings["options"]
    parameters, length = problem["parameters"], problem.get("tokens_per_example")
    question = dataclasses.replace(question, hyper_scaling=options.get("hyper_scaling", "none"))
    runs = constant(result.runs)
    if has_fixed_budget(result):
        ended = (x for x in runs if x.status.has_ended and x.status != Status.FAILED)
        losses = [readings.final_loss_of(run, length) for run in ended]
        return list(sweeps_of_final_losses(losses, parameters, question))
    observed = refined(list(map(observation_of, runs)), runs, options["target"])
    return list(sweeps_of_steps(observed, parameters, length, f"{options['target']:g}", question))


def check_comparable(results: Sequence[ScanResult]) -> None:
    """Raises unless the scans judge their runs by the same measure."""
    measures = sorted({readings.watched(result.settings["options"]) for result in results})
    if measures[1:]:
        raise InputError(f"some scans watch the {' and others the '.join(measures)}; give one kind")
