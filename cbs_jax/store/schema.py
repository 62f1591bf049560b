"""What the files of a results folder must hold. Each check raises `ValueError` with the fault."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
import numpy as np

from cbs_jax.core.options import METRICS, STOPPING_RULES
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import COLUMNS, REPORTED, Run, examples_at

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Seed = Annotated[int, msgspec.Meta(ge=0)]
_IDENTITY = (
    "run_id",
    "optimizer",
    "learning_rate",
    "hyperparameters",
    "batch_size",
    "seed",
    "ramp",
)
# Folders of earlier formats may lack these columns.
_OPTIONAL = (
    *("full_loss_steps", "examples_repeated", "failure", "schedule_end", "rate_rule"),
    *("accumulation", "fixed_examples", "shortened_by", "scaled_hyperparameters", "ramp"),
    *("devices", "microbatch_size", "parameters", "tokens_per_example"),
)


class _Trainer(TypedDict):
    text: str
    digest: NotRequired[str]
    code: NotRequired[str]


class _Problem(TypedDict):
    model: str | None
    parameters: _Count | None
    examples: _Count | None
    shapes: str | None
    code: str | None
    data: str | None
    eval_data: str | None
    tokens_per_example: NotRequired[_Count | None]
    stream_sample: NotRequired[_Count]
    trainer: NotRequired[_Trainer]
    random_fields: NotRequired[list[str]]


class _Options(TypedDict):
    batch_sizes: list[_Count]
    seeds: list[_Seed]
    target: float | None
    stopping_rule: Literal[*STOPPING_RULES, REPORTED]  # type: ignore[valid-type]
    metric: Literal[*METRICS]  # type: ignore[valid-type]
    eval_examples: _Count | None
    eval_chunk: _Count | None
    sampling: str
    statistics: bool
    reference: str
    multiple_of: NotRequired[_Count | None]
    overhead: NotRequired[_Positive]


class _Optimizer(TypedDict):
    kind: str | None
    code: list[tuple[float | None, int, int, str | None]]


class _ListedRun(msgspec.Struct, forbid_unknown_fields=True):
    run_id: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]+$")]
    optimizer: str
    learning_rate: float | None
    hyperparameters: dict[str, Any]
    batch_size: _Count
    seed: _Seed
    stopping_rule: str
    max_steps: _Count
    rate_rule: str | None = None
    accumulation: _Count | None = None
    fixed_examples: _Count | None = None
    shortened_by: Annotated[float, msgspec.Meta(gt=1)] | None = None
    scaled_hyperparameters: dict[str, float] | None = None
    ramp: Ramp | None = None


class _Costs(msgspec.Struct, forbid_unknown_fields=True):
    widths: tuple[_Count, _Count]
    lanes: Annotated[int, msgspec.Meta(ge=2)]
    alone: tuple[float, float]
    together: tuple[float, float]


class _Plan(TypedDict, total=False):
    costs: _Costs | None
    shared_microbatch: _Count | None


class _Evidence(TypedDict):
    limit: _Positive
    examples: _Positive
    rates: dict[Annotated[str, msgspec.Meta(pattern=r"^[1-9]\d*$")], _Positive]
    searched: bool


class _Inputs(TypedDict):
    files: dict[str, str]
    variables: dict[str, str]
    values: dict[str, str]
    opened: list[str]
    listed: list[str]
    outputs: list[str]
    is_watched: bool
    working_folder: str
    started: float


class _Wanted(TypedDict):
    run_id: str
    command: list[str]
    log: str


class _Study(TypedDict):
    kind: str
    batch_sizes: list[_Count]
    labels: list[str]
    pilot_batch: NotRequired[_Count]
    follows_others: NotRequired[bool]
    asked: NotRequired[dict[str, int]]
    examples_checked: NotRequired[int | None]
    out_of_budget: NotRequired[bool]
    next: NotRequired[list[_Wanted]]


class _Settings(TypedDict):
    problem: _Problem
    options: _Options
    optimizers: dict[str, _Optimizer]
    versions: dict[str, str | None]
    plan: _Plan
    runs: list[_ListedRun]
    jax: NotRequired[dict[str, Any]]
    annealed: NotRequired[list[str]]
    inputs: NotRequired[_Inputs]
    assumed_unchanged: NotRequired[list[str]]
    study: NotRequired[_Study]
    unfinished: NotRequired[bool]
    notes: NotRequired[list[str]]
    branches: NotRequired[dict[str, list[tuple[_Count, int, int, bool]]]]
    branch_checks: NotRequired[dict[str, dict[str, int]]]
    fresh_seeds: NotRequired[list[_Seed]]
    tried_ramps: NotRequired[list[str]]
    ramp_evidence: NotRequired[dict[str, _Evidence]]


def check_settings(document: dict[str, Any]) -> None:
    """Checks the contents of `settings.json`."""
    runs = msgspec.convert(document, _Settings, dec_hook=_decode)["runs"]
    if len({run.run_id for run in runs}) < len(runs):
        raise ValueError("it lists a run twice")


def parse_run(record: dict[str, Any], listed: Run) -> Run:
    """The run in a file under `runs/`, which must be the one that the settings list there."""
    if missing := [x for x in (*COLUMNS, "curve", "statistics") if x not in (*record, *_OPTIONAL)]:
        raise ValueError(f"it has no {missing[0]}")
    run = msgspec.convert(record, Run, dec_hook=_decode)
    if other := [name for name in _IDENTITY if getattr(run, name) != getattr(listed, name)]:
        raise ValueError(f"its {other[0]} is not the one that settings.json lists")
    if run.steps % 1 or not 0 <= run.steps <= run.sfo <= examples_at(run, run.steps):
        raise ValueError("its steps and examples disagree")
    if run.curve and not run.curve.keys() >= {"steps", "value", "error", "batch_loss"}:
        raise ValueError("its curve lacks a column")
    histories = (run.statistics.history, run.statistics.noise_history) if run.statistics else ()
    for columns in filter(None, (run.curve, *histories)):
        if "steps" not in columns or len(set(map(len, columns.values()))) > 1:
            raise ValueError("it has columns of unequal length")
    return run


def _decode(kind: type, values: Any) -> Ramp | np.ndarray:
    """A ramp; or an array, with NaN for null, in which whole numbers stay whole."""
    if kind is Ramp:
        return Ramp(values)
    numbers = msgspec.convert(values, list[int | float | None])
    return np.array(numbers, float if None in numbers else None)
