"""A study's own `runs.csv`, which has been copied or edited and so lacks its settings."""

import json

import pandas as pd

from cbs_jax.logs import names
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

# Its batch size is global and its status is final, so these could only mislead.
_BESIDE_THE_POINT = ["devices", "microbatch_size", "accumulation", "max_steps"]


def is_table(table: Table) -> bool:
    return table.find("stopping_rule") is not None


def read(table: Table, options: ReadingOptions) -> Table:
    """Its runs of constant sizes."""
    if _is_filled(table, "accumulation").any() and not options.devices:
        raise table.error("these runs count micro-batches; name the scan's folder instead")
    # A ramp has the size that it starts with.
    is_ramp = _is_filled(table, "ramp")
    if is_ramp.all():
        raise table.error("every run is a ramp, and a fit needs constant batch sizes")
    if is_ramp.any():
        table.notes.append("The runs that have a ramp are left out.")
    unwanted = [name for name in _BESIDE_THE_POINT if name not in (options.devices, *options.by)]
    frame = table.frame.drop(columns=unwanted, errors="ignore")
    # A run that failed or diverged may not have reported its model.
    for name in {"parameters", "tokens_per_example"} & {*table.names}:
        if len(counts := set(table.text(name)) - {""}) == 1:
            frame[name] = counts.pop()
    table.unit = "updates"
    return table.holding(frame[~is_ramp])


def rate_rules(table: Table) -> list[str]:
    """The runs of one rule for the rate make one curve."""
    if is_table(table) and "rate_rule" in table.names:
        return list(table.text("rate_rule"))
    return [""] * len(table)


def labels(table: Table, optimizers: pd.Series | None) -> dict[str, pd.Series]:
    """The settings that differ between runs of one optimizer."""
    found = {}
    if name := table.find("stopping_rule"):
        found["stopping_rule"] = table.labels(name, "group")
    if name := table.find("hyperparameters"):
        texts = table.labels(name, "group")
        parsed = pd.DataFrame(list(map(_hyperparameters, texts)), texts.index).fillna("")
        found |= {key: x for key, x in parsed.items() if names.rank(key, "learning rate") is None}
    keys = [0] * len(table) if optimizers is None else optimizers.to_numpy()
    return {key: x.where(x.groupby(keys).transform("nunique") > 1, "") for key, x in found.items()}


def _hyperparameters(text: str) -> dict[str, str]:
    try:
        return {key: str(value) for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        return {"hyperparameters": text}


def _is_filled(table: Table, name: str) -> pd.Series:
    if name not in table.names:
        return pd.Series(False, table.frame.index)
    return table.text(name).ne("").astype(bool)
