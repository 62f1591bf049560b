"""Reads a scan that watched both stopping rules as if it had watched one."""

import dataclasses

import numpy as np

import cbs_jax as cbs
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import Run, Status
from cbs_jax.study.kind import result_of
from experiments.paper.studies import EPOCHS, RULES

NOTE = (
    "The runs went on until both stopping rules had passed. Their training accuracy and their "
    "statistics are from that end."
)


def under(result: cbs.Result, rule: str) -> cbs.Result:
    """The runs that have started, with K by `rule`. What it returns can be read again."""
    n = result.settings["problem"]["examples"]
    runs = [_under(run, rule, n) for run in result.runs if run.steps]
    budget = {"max_epochs": EPOCHS, "max_steps": None}
    options = result.settings["options"] | {"stopping_rule": rule} | budget
    return result_of(Evidence(runs, result.settings | {"options": options}, notes=[NOTE]))


def _under(run: Run, rule: str, n: int) -> Run:
    epoch = -(-n // run.batch_size)
    curve = {"full_loss": run.curve["value"], "full_loss_error": run.curve["error"]} | run.curve
    if rule == "full":
        curve |= {"value": curve["full_loss"], "error": curve["full_loss_error"]}
    else:
        curve |= {"value": curve["epoch_mean"], "error": np.full_like(curve["error"], np.nan)}

    # The curve spans the whole run, whichever rule `run.steps` follows.
    last, budget = int(curve["steps"][-1]), EPOCHS * epoch
    steps = getattr(run, RULES[rule])
    if steps and steps <= budget:
        status = "reached"
    elif last >= budget:
        steps, status = budget, "exhausted"
    else:
        steps, status = last, "stopped" if np.isfinite(curve["batch_loss"][-1]) else "diverged"
        status = "diverged" if run.status == "diverged" else status

    # An epoch's mean stands until the next epoch ends.
    held = (curve["steps"] >= steps) & (curve["steps"] < steps + (1 if rule == "full" else epoch))
    exact = rule != "full" or (curve["error"][held] == 0).all()
    loss = next((float(x) for x in curve["value"][held] if exact and np.isfinite(x)), None)
    return dataclasses.replace(
        run,
        stopping_rule=rule,
        status=Status(status),
        steps=steps,
        sfo=steps // epoch * n + steps % epoch * run.batch_size,
        final_loss=loss,
        seconds=run.seconds and run.seconds / run.steps * steps,
        max_steps=budget,
        curve=curve,
    )
