"""What a reader of some runs has to know, in sentences."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cbs_jax.core.answer import Caveat
from cbs_jax.core.evidence import Evidence, is_coarse, is_untimed
from cbs_jax.core.run import Run, Status, failure_of
from cbs_jax.report.caveats import sentence
from cbs_jax.text import counted

# With fewer, one more epoch adds over the default overhead of 20%.
_ENOUGH_EPOCHS = 5


def notes_on(evidence: Evidence) -> list[str]:
    """Each note once."""
    notes = progress_of(evidence)
    for part in evidence.parts or [evidence]:
        notes += part.notes
        notes += _about_study(part.runs, part.settings) if part.options else ()
    return list(dict.fromkeys(notes))


def progress_of(evidence: Evidence) -> list[str]:
    """The note that it is unfinished, if it is."""
    if evidence.finished:
        return []
    left = sum(run.status == Status.RUNNING for run in evidence.runs)
    state = f"{left} of {len(evidence.runs)} runs have not ended"
    if evidence.settings.get("unfinished") or not left:
        state = "it has more runs to choose"
    return [
        f"This {evidence.study.get('kind', 'study')} is unfinished: {state}. Any answer may still "
        "move; repeat the command to go on."
    ]


def _about_study(runs: Sequence[Run], settings: dict[str, Any]) -> Iterator[str]:
    if not settings.get("unfinished"):
        yield from _about_stopped(runs, settings["study"])
    if settings["study"].get("follows_others") and settings["study"]["kind"] == "estimate":
        yield (
            "Its folder has measured runs too. The page and fit answer from all the runs, and only "
            "estimate itself predicts from the pilot."
        )
    if assumed := settings.get("assumed_unchanged"):
        changed = ", ".join(dict.fromkeys(assumed))
        yield f"Runs from before a change in {changed} were kept, on request."
    if "trainer" in settings.get("problem", {}):
        yield from _own_trainer(runs, settings["study"])
        yield from _command_length(settings["problem"]["trainer"]["text"], runs)
        return
    for label in dict.fromkeys(run.label for run in runs if run.accumulation):
        yield (
            f"{label} accumulates gradients. Its batch sizes and steps here are those of whole "
            "updates. The sizes that the scan was given, those in runs.csv and the b in a rate's "
            "formula are micro-batches. So are those in total_steps, which a schedule inside the "
            "accumulation must divide by their number."
        )
    for name, known in settings.get("optimizers", {}).items():
        if known.get("wrong_weights"):
            yield (
                f"An earlier release evaluated {name} at its training weights, so its steps are "
                "wrong; repeat the scan to train it again."
            )
    yield from _annealing(runs, settings)
    yield from _whole_epochs(runs, settings)
    yield from _problem(settings)
    if budget := max((run.fixed_examples or 0 for run in runs), default=0):
        yield from _data(budget, settings)
    if any(run.scaled_hyperparameters for run in runs):
        rule, size = (settings["options"][name] for name in ("hyper_scaling", "lr_batch"))
        yield f"A label's settings hold at b = {size}; the rule {rule} gives each size its own."


def _own_trainer(runs: Sequence[Run], study: dict[str, Any]) -> Iterator[str]:
    if failed := [run for run in runs if run.status == Status.FAILED]:
        cure = "repeating the study tries again"
        if study.get("tries_once"):
            cure = "they count as spent, and are not tried again"
        elif "next" in study:
            cure = f"to try one again, delete its logs, such as queue/{failed[0].run_id}.*.log"
        yield (
            f"{counted(len(failed), 'run')} failed, at b = {_sizes(failed)}, and so measured "
            f"nothing; {cure}. {failure_of(failed[0])}"
        )
    if untimed := list(filter(is_untimed, runs)):
        yield (
            f"At b = {_sizes(untimed)} the first report already met the target, so the steps are "
            "unknown and are left out; report more often, or set a harder target."
        )
    if coarse := list(filter(is_coarse, runs)):
        yield f"At b = {_sizes(coarse)} reports are rare, so the fit reads the steps between two."
    if zeros := [x for x in runs if x.status == Status.DIVERGED and x.curve["value"][-1] == 0]:
        yield (
            f"At b = {_sizes(zeros)} the loss fell to exactly 0, as some trainers report NaN, so "
            "those runs count as diverged. If it is real, add 1 to the loss and to the target."
        )
    if any(np.isnan(run.curve["error"]).any() for run in runs if run.curve):
        yield "The reported loss is noisy, so each run is judged by its trend."


def _command_length(command: str, runs: Sequence[Run]) -> Iterator[str]:
    """Whether a command anneals cannot be seen, but only whether it is told over how many steps."""
    is_fixed, is_told = any(run.fixed_examples for run in runs), "{max_steps}" in command
    if is_fixed and not is_told and "{batch_size" in command:
        yield (
            "The command has no {max_steps}, so its rate cannot anneal over each run's budget. "
            "This answer holds only for a constant rate."
        )
    elif is_told and not is_fixed:
        yield (
            "If the command anneals over {max_steps}, this answer depends on that budget as well "
            "as on the target. To judge annealed runs, give --fixed-examples instead."
        )


def _sizes(runs: Sequence[Run]) -> str:
    return ", ".join(map(str, sorted({run.batch_size for run in runs})))


def _about_stopped(runs: Sequence[Run], study: dict[str, Any]) -> Iterator[str]:
    if study.get("out_of_budget"):
        yield "The budget of examples ran out; a larger one keeps these runs, and goes on."
        begun = {run.label for run in runs if run.run_id in study.get("asked", [run.run_id])}
        if others := [label for label in study["labels"] if label not in begun]:
            yield f"It left nothing for {', '.join(others)}."
    if cut := sum(run.status == Status.STOPPED for run in runs if run.fixed_examples):
        yield (
            f"The answers leave out {counted(cut, 'run')} that stopped short of the budget; "
            "repeat the command that began them."
        )


def _annealing(runs: Sequence[Run], settings: dict[str, Any]) -> Iterator[str]:
    for name, run in {run.optimizer_name: run for run in runs}.items():
        anneals = name in settings["annealed"]
        if anneals and not run.fixed_examples:
            yield sentence(Caveat("annealed", {"name": name}))
        elif run.fixed_examples and not anneals and "schedule_free" not in name:
            yield (
                f"The rate of {name} does not anneal over each run's budget, which as a rule "
                "counts against small batches. A factory that takes total_steps can make it."
            )


def _whole_epochs(runs: Sequence[Run], settings: dict[str, Any]) -> Iterator[str]:
    examples = settings.get("problem", {}).get("examples")
    watched = (run for run in runs if run.stopping_rule in ("epoch-mean", "both"))
    by_mean = (x for x in watched if x.status == Status.REACHED and x.steps == x.epoch_mean_steps)
    if examples and (few := [x for x in by_mean if x.sfo < _ENOUGH_EPOCHS * examples]):
        yield (
            f"At b = {_sizes(few)} an epoch's mean passed in under {_ENOUGH_EPOCHS} epochs. That "
            "rule counts whole epochs, too coarse here to tell sizes apart; use the rule full."
        )


def _problem(settings: dict[str, Any]) -> Iterator[str]:
    problem, size = settings["problem"], settings["options"]["microbatch_size"]
    if sampled := problem.get("stream_sample"):
        yield f"Losses are measured on a fixed sample of {sampled:,} examples of the stream."
    if problem.get("ignores_seed"):
        yield (
            "The stream gives the same examples for every seed. So seeds differ only in their "
            "initial weights, and any sample of it repeats its first examples."
        )
    if fields := problem.get("random_fields"):
        yield (
            f"Each reading gives other values of {', '.join(fields)}. Evaluations keep one, "
            "random augmentation included. A resumed scan makes another, and cannot compare them."
        )
    if problem.get("whole_on_mesh"):
        yield (
            "No weight is split over the mesh, so each device holds them all. Linen's logical "
            "names need nn.logical_axis_rules around the scan."
        )
    if problem.get("outdated_chunks") and settings["options"]["stopping_rule"] != "epoch-mean":
        yield (
            "An earlier release evaluated this study's BatchNorm on 128 examples at a time. "
            "That overstates the steps of large batch sizes; repeat it in another folder."
        )
    if problem.get("auxiliary_by_piece"):
        yield f"The loss's auxiliary term is that of each micro-batch of {size} alone, averaged."
    if problem.get("normalises_pieces"):
        yield f"The model normalises each micro-batch of {size} alone, as ghost BatchNorm does."
    elif problem.get("state_by_piece"):
        yield (
            f"The model's state is passed through each micro-batch of {size} in turn, so a "
            "counter in it counts those, and not steps."
        )


def _data(budget: int, settings: dict[str, Any]) -> Iterator[str]:
    if settings["options"]["stopping_rule"] != "validation":
        yield "Final losses are on the training data, and not on held-out eval_data."
    if (passes := budget / (settings["problem"]["examples"] or math.inf)) > 1.05:
        yield f"A budget of {budget:,} examples makes {passes:,.1f} passes over the training data."
