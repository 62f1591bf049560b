"""What `find_ramp` returns. Nothing here needs JAX."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from cbs_jax.analysis.headline import instruction
from cbs_jax.analysis.ramps.comparing import Constant, RampComparison
from cbs_jax.analysis.ramps.text import measurement
from cbs_jax.analysis.results import CONFIDENCE, Estimate, flatten
from cbs_jax.analysis.text import paragraph
from cbs_jax.analysis.use import Use
from cbs_jax.core.ramp import Ramp, as_text
from cbs_jax.core.run import plain
from cbs_jax.results.scan import ScanResult, notes_on
from cbs_jax.text import encodable, printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupRamp:
    """The best ramp for one optimizer, and what it was measured to give on fresh seeds.

    Attributes:
        label: The group in words. It is the user's text, so escape it for markup.
        ramp: None if no constant size ended well. Its factors multiply `learning_rate`.
        wins: Whether the whole interval of `steps_saved` is above 0.
        steps, loss, examples: The ramp's means.
        constant: The constant size that gives the same loss on the same data, with its results.
        use: The best constant setting, as a fit gives it, for where no ramp wins.
        examples_used: By all the runs for this group; `examples_to_measure` were on fresh seeds.
    """

    label: str
    recommendation: str
    examples_used: int
    examples_to_measure: int = 0
    ramp: Ramp | None = None
    learning_rate: float | None = None
    hyperparameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    wins: bool = False
    steps: float | None = None
    loss: float | None = None
    examples: float | None = None
    constant: Constant | None = None
    steps_saved: Estimate = Estimate()  # noqa: RUF009 (it is immutable)
    use: Use | None = None
    caveats: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        others = {"constant": self.constant and self.constant._asdict()}
        return dict(plain(vars(self) | others | flatten({"steps_saved": self.steps_saved})))


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class RampResult(ScanResult):
    """The runs that `find_ramp` chose, and its answers. Print it to read them.

    Attributes:
      groups: One for each optimizer, fixed rate and budget; none while it is unfinished.
      examples_used: By every step and probe that it asked for, those of an earlier scan included.

    Examples:
      >>> found = cbs.find_ramp(problem, "sgd", batch_sizes=[2, 4, 8], target=0.1, time_limit=1e-9)
      >>> found.finished, found.groups
      (False, ())
    """

    groups: tuple[GroupRamp, ...]
    examples_used: int

    def to_dict(self) -> dict[str, Any]:
        """The answers and the runs, as strict JSON data."""
        return {
            "groups": [group.to_dict() for group in self.groups],
            "examples_used": self.examples_used,
            "confidence": CONFIDENCE,
            "notes": notes_on(self),
            "finished": self.finished,
            "folder": self.folder and str(self.folder),
            "runs": plain([run.to_dict() for run in self.runs]),
        }

    def __repr__(self) -> str:
        lines = [line for group in self.groups for line in _lines(group)]
        lines += [paragraph(note, indent="") for note in notes_on(self)]
        return encodable("\n".join(lines).rstrip())


def wins(found: RampComparison) -> bool:
    """Whether the seeds show that a ramp saves steps."""
    interval = found.steps_saved.interval
    return bool(interval and interval[0] > 0)


def recommend(found: RampComparison, rate: float | None, use: Use | None, is_held: bool) -> str:
    """What to train with, and what was measured."""
    rate_text = f" learning rate {rate:.10g} times its factors" if rate else " its factors"
    if wins(found):
        return f"Use this ramp, with{rate_text}. {measurement(found, fresh=True)}"
    advice = f" {instruction(use, found.ramp.tokens_per_example, is_held=is_held)}" if use else ""
    best = f"The best ramp, below, had{rate_text}."
    return f"No ramp is shown to win.{advice} {best} {measurement(found, fresh=True)}"


def _lines(group: GroupRamp) -> Iterator[str]:
    yield from (printable(group.label), paragraph(group.recommendation))
    yield from (paragraph(caveat, bullet="- ") for caveat in group.caveats)
    if group.ramp:
        yield from ("", *(f"  {row}" for row in str(group.ramp).splitlines()), "")
        rate = f", with --lr {group.learning_rate:.10g}" if group.learning_rate else ""
        yield f"  As a batch size: {as_text(group.ramp)}{rate}"
    finding, measuring = group.examples_used - group.examples_to_measure, group.examples_to_measure
    yield from (paragraph(f"Finding took {finding:,} examples, and measuring {measuring:,}."), "")
