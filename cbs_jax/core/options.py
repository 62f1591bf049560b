"""Every option of a study, declared once.

The flags, the keys of study files, the docstring of `scan`, the checks of values and the rules of
resuming all come from `Options`. A test holds the signatures in `api.py` to it.
"""

import enum
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import msgspec

from cbs_jax.core import option_types as types
from cbs_jax.core.ramp import Ramp, steps_within

MAX_STEPS = 2**31 - 2
DEFAULT_EPOCHS, DEFAULT_LR_BATCH, DEFAULT_PRECISION = 200, 256, "tensorfloat32"
DEFAULT_OVERHEAD, DEFAULT_REFERENCE_BATCH = 0.2, 256
SCALINGS = ("none", "linear", "sqrt", "tuned")
HYPER_SCALINGS = ("none", "half-life", "sde", "timescale")
# The named schedules whose length is that of the run.
SPANNING_SCHEDULES = ("step-decay", "cosine", "linear", "wsd")
# The share of a run in which the schedule wsd decays.
DEFAULT_DECAY = 0.2
STOPPING_RULES = ("full", "epoch-mean", "both", "validation")
METRICS = ("loss", "accuracy")
SAMPLINGS = ("shuffle", "independent", "epochs")
PRECISIONS = ("float32", "tensorfloat32", "bfloat16")
LAYOUTS = ("auto", "fused", "split")


class StudyKind(NamedTuple):
    """A kind of study, as the command line offers it. `study/` has a module of its name."""

    summary: str
    takes: set[str]  # Its own options. One that no kind lists here is taken by all.

    @property
    def lacks(self) -> set[str]:
        return {name for kind in STUDIES.values() for name in kind.takes} - self.takes


OF_A_COMMAND = {"command", "queue", "jobs", "silence_limit"}
OF_A_TARGET = {"target", "metric", "max_epochs", "max_steps", "max_examples"}
STUDIES = {
    "scan": StudyKind(
        "Train at many batch sizes, to a target or on a fixed budget, and compare them.",
        takes={"dry_run", *OF_A_COMMAND, *OF_A_TARGET},
    ),
    "search": StudyKind(
        "Find the batch size to use, from the few runs of a scan that decide it.",
        takes={"overhead", "budget", *OF_A_COMMAND, *OF_A_TARGET},
    ),
    "estimate": StudyKind(
        "Predict the batch size to use, from one pilot run.",
        takes={"overhead", "budget", "pilot_batch", *OF_A_TARGET},
    ),
    "ramp": StudyKind(
        "Find a batch size that grows during training, and measure the steps that it saves.",
        takes={"overhead", *OF_A_TARGET},
    ),
    "ladder": StudyKind(
        "Spend a small share of a larger run on searches, and predict its batch size and rate.",
        takes={"overhead", "dry_run", *OF_A_COMMAND},
    ),
}


class Role(enum.Enum):
    """What becomes of a study when an option changes."""

    FIXED = enum.auto()  # It decides what a run is, so a folder refuses another value.
    FREE = enum.auto()  # A folder takes another value, but the command's default folder changes.
    OPERATIONAL = enum.auto()  # It says how to run the study, not what the study is.
    LOCAL = enum.auto()  # The same, and it may even differ between the hosts of one scan.


class Option(NamedTuple):
    """All that is known of an option but its name and default, which are its field's."""

    type: types.Type
    help: str
    role: Role = Role.FREE
    # The flag's name, if it is not the keyword's.
    flag: str | None = None
    is_flag: bool = True
    # Whether `settings.json` lists it.
    recorded: bool = True


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The checked options of a study."""

    optimizers: Annotated[
        Any,
        Option(
            types.OPTIMIZERS,
            "Any of sgd, momentum, heavy-ball, adam, adam-monotone, amsgrad and optax:NAME, with "
            "settings as in 'adam(b1=0.8,lr=1e-3)'. Python also takes optax transformations and "
            "factories, in a list or in a dict by label.",
            flag="optimizer",
            recorded=False,
        ),
    ]
    batch_sizes: Annotated[
        tuple[int, ...],
        Option(types.SIZES, "Any sizes from 1 to the number of examples; for a scan, ramps too."),
    ]
    ramps: Annotated[
        tuple[Ramp, ...],
        Option(types.RAMPS, "Those that were among batch_sizes.", is_flag=False, recorded=False),
    ] = ()
    target: Annotated[
        float | None, Option(types.NUMBER, "The loss, or accuracy, that ends a run.", Role.FIXED)
    ] = None
    fixed_examples: Annotated[
        tuple[int, ...] | None,
        Option(
            types.COUNTS,
            "In place of a target: train every run on so many examples, and compare final losses.",
        ),
    ] = None
    fixed_tokens: Annotated[
        tuple[int, ...] | None,
        Option(types.COUNTS, "The same in tokens, for a problem that has them.", recorded=False),
    ] = None
    learning_rates: Annotated[
        Any,
        Option(
            types.RATES,
            "The rates to try; by default each optimizer's own.",
            flag="lr",
            recorded=False,
        ),
    ] = None
    lr_scaling: Annotated[
        str,
        Option(
            types.choice(SCALINGS),
            "How the rate follows the batch size. A search, a ramp and a ladder tune it if they "
            "can set it, and a scan holds it. A folder keeps the rule that it began with.",
            Role.FIXED,
        ),
    ] = "none"
    lr_batch: Annotated[
        int | None,
        Option(
            types.count(),
            "Under a rule of scaling, the size that the given rates and settings are for; "
            f"{DEFAULT_LR_BATCH} by default.",
            Role.FIXED,
        ),
    ] = None
    hyper_scaling: Annotated[
        str,
        Option(types.choice(HYPER_SCALINGS), "How other settings follow the size.", Role.FIXED),
    ] = "none"
    hyperparameters: Annotated[
        Mapping[str, Any] | None,
        Option(
            types.GRID,
            "Values to try on each optimizer that takes that name.",
            flag="hyper",
            recorded=False,
        ),
    ] = None
    seeds: Annotated[
        tuple[int, ...],
        Option(
            types.SEEDS,
            "How many, or a list of them. By default a search has at most three at a size, or "
            "one if it tunes on a fixed budget. A ramp is measured on three, and the others have "
            "one.",
        ),
    ] = (0,)
    max_epochs: Annotated[
        float | None,
        Option(types.POSITIVE, f"A run's budget; {DEFAULT_EPOCHS} if no other is given."),
    ] = None
    max_steps: Annotated[int | None, Option(types.count(MAX_STEPS), "A run's budget in steps.")] = (
        None
    )
    max_examples: Annotated[int | None, Option(types.count(), "A run's budget in examples.")] = None
    stopping_rule: Annotated[
        str,
        Option(
            types.choice(STOPPING_RULES),
            "Which loss judges a run. Under a fixed budget, any held-out data does by default.",
            Role.FIXED,
        ),
    ] = "full"
    metric: Annotated[
        str, Option(types.choice(METRICS), "What the rule validation watches.", Role.FIXED)
    ] = "loss"
    eval_examples: Annotated[
        int | None, Option(types.count(), "Evaluate a fixed sample of this size.", Role.FIXED)
    ] = None
    eval_chunk: Annotated[
        int | None,
        Option(
            types.count(),
            "The examples evaluated at a time: about 128, or 2048 under BatchNorm.",
            Role.FIXED,
        ),
    ] = None
    sampling: Annotated[
        str, Option(types.choice(SAMPLINGS), "How batches are drawn.", Role.FIXED)
    ] = "shuffle"
    microbatch_size: Annotated[
        int | None,
        Option(
            types.count(), "Accumulate each gradient over so many examples at a time.", Role.FIXED
        ),
    ] = None
    precision: Annotated[
        str | None,
        Option(
            types.choice(PRECISIONS),
            f"The arithmetic of products and convolutions; {DEFAULT_PRECISION} by default.",
            Role.FIXED,
        ),
    ] = None
    mesh: Annotated[
        Any,
        Option(
            types.MESH,
            "The devices for a model that names its own sharding; by default JAX's current mesh.",
            Role.LOCAL,
            is_flag=False,
            recorded=False,
        ),
    ] = None
    multiple_of: Annotated[
        int | None,
        Option(
            types.count(),
            "What the size to use must be a multiple of, such as your devices × your micro-batch. "
            "By default it is 2^k, 3·2^k or a size that was run.",
            Role.OPERATIONAL,
        ),
    ] = None
    command: Annotated[
        Any,
        Option(
            types.COMMAND,
            "Your own trainer, with {batch_size}, or a share such as {batch_size/8}, and any of "
            "{learning_rate}, {seed}, {max_steps}, {job} and {port} among its arguments. It prints "
            'lines such as {"step": 10, "loss": 2.3}.',
            recorded=False,
        ),
    ] = None
    queue: Annotated[
        bool,
        Option(
            types.SWITCH,
            "Start no run of the command, but print those that are wanted next. Repeating the "
            "study reads their logs.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = False
    jobs: Annotated[
        int,
        Option(
            types.count(),
            "How many runs of your own trainer go at once.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = 1
    silence_limit: Annotated[
        float,
        Option(
            types.SECONDS,
            "A run of your own trainer fails if it reports no loss for so many seconds.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = 1800.0
    layout: Annotated[str, Option(types.choice(LAYOUTS), "How runs share compiled programs.")] = (
        "auto"
    )
    lanes: Annotated[int | None, Option(types.count(), "The most runs to vmap together.")] = None
    timing: Annotated[bool, Option(types.SWITCH, "Measure each run's seconds.")] = True
    statistics: Annotated[
        bool, Option(types.SWITCH, "Record each run's statistics.", Role.FIXED)
    ] = True
    reference: Annotated[
        Any,
        Option(
            types.text("θ"),
            "The theorem's point: last, twin, or parameters, as a tree or an .npz file.",
            Role.FIXED,
        ),
    ] = "last"
    memory: Annotated[
        int | None, Option(types.BYTES, "The most bytes to use on each device.", Role.LOCAL)
    ] = None
    out: Annotated[
        Any,
        Option(
            types.text("DIR"),
            "A folder for results and checkpoints. Repeating a study resumes it, and can add runs.",
            Role.LOCAL,
            recorded=False,
        ),
    ] = None
    time_limit: Annotated[
        float | None, Option(types.SECONDS, "Save and stop after so many seconds.", Role.LOCAL)
    ] = None
    checkpoint_seconds: Annotated[
        float, Option(types.POSITIVE, "The longest time between checkpoints.", Role.OPERATIONAL)
    ] = 60.0
    assume_unchanged: Annotated[
        bool,
        Option(
            types.SWITCH,
            "Keep a folder's runs though your code has changed, since that cannot alter them.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = False
    dry_run: Annotated[
        bool,
        Option(
            types.SWITCH,
            "Only show the plan, and train nothing.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = False
    progress: Annotated[
        bool,
        Option(
            types.SWITCH,
            "Show progress on standard error.",
            Role.LOCAL,
            is_flag=False,
            recorded=False,
        ),
    ] = False
    cache: Annotated[
        bool,
        Option(
            types.SWITCH,
            "Keep compiled programs and timings in the user's cache folder.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = True
    handle_signals: Annotated[
        bool,
        Option(
            types.SWITCH,
            "Save before Ctrl-C, SIGTERM or a hang-up takes effect.",
            Role.LOCAL,
            is_flag=False,
            recorded=False,
        ),
    ] = True
    overhead: Annotated[
        float,
        Option(
            types.OVERHEAD,
            "The share of extra examples that the recommended size may cost.",
        ),
    ] = DEFAULT_OVERHEAD
    budget: Annotated[
        int | None,
        Option(
            types.count(),
            "The most examples to use, over all runs.",
            Role.OPERATIONAL,
            recorded=False,
        ),
    ] = None
    pilot_batch: Annotated[
        int | None,
        Option(
            types.count(),
            "The pilot's batch size; by default the middle one.",
            recorded=False,
        ),
    ] = None

    @property
    def all_sizes(self) -> list[int]:
        """The constant sizes and those of the ramps' stages, in order."""
        return sorted({*self.batch_sizes, *(x.batch_size for r in self.ramps for x in r.stages)})

    def step_budget(self, size: int | Ramp, n: int | None) -> int:
        """The most steps that a run on `n` examples, or on a stream, may take."""
        limits = [self.max_steps or MAX_STEPS]
        if self.max_epochs is not None and n:
            epochs = Fraction(str(self.max_epochs))
            if self.sampling == "epochs" and isinstance(size, int):
                limits.append(math.ceil(epochs * -(-n // size)))
            else:
                limits.append(steps_within(size, math.ceil(epochs * n) - 1) + 1)
        if self.max_examples is not None:
            limits.append(steps_within(size, self.max_examples))
        return min(limits)


def declared(options: type) -> dict[str, Option]:
    """The `Option` of each field of a class such as `Options`."""
    hints = get_type_hints(options, include_extras=True)
    return {name: get_args(hint)[1] for name, hint in hints.items()}


OPTIONS = declared(Options)
# The options that a study of a user's own trainer takes.
OWN_TRAINER_OPTIONS = {
    *("batch_sizes", "target", "fixed_examples", "max_steps", "max_examples", "seeds"),
    *("learning_rates", "lr_scaling", "lr_batch", "hyperparameters", "multiple_of"),
    *("command", "queue", "jobs", "silence_limit", "timing", "out", "time_limit", "progress"),
    *("handle_signals", "overhead", "budget", "statistics", "cache", "assume_unchanged"),
}
