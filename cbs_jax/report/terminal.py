"""A result as plain text."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.laws.unswept import NextLadder
from cbs_jax.analysis.ramps import FoundRamp, RampComparison
from cbs_jax.core.answer import Answer
from cbs_jax.core.ramp import Ramp, as_text
from cbs_jax.planning.decision import Decision
from cbs_jax.planning.ramps import PlannedRamp
from cbs_jax.report import decisions, tables, wording
from cbs_jax.report.table import ReportTable, Row
from cbs_jax.text import amount, encodable, printable

_WIDTH = 100
# These are part of the answer itself, and the others of its details.
_LEADING_TABLES = "law", "backtest"


def summary(
    answers: Sequence[Answer],
    ramps: Sequence[RampComparison],
    before: Sequence[str],
    after: Sequence[str],
    evidence: Sequence[ReportTable],
) -> str:
    """Each answer and ramp, between the notes `before` and `after`, and then some tables."""
    (warnings, shared), blocks = _warnings(answers), [_paragraphs(before)]
    for answer, own in zip(answers, warnings, strict=True):
        blocks += _blocks(answer, own)
    for found in ramps:
        assert found.ramp
        heading = printable(f"{found.label}, with the ramp {as_text(found.ramp)}")
        blocks.append(f"{heading}\n{_paragraph(wording.measurement(found))}")
    blocks += [_paragraphs([*shared, *after]), *(table.text() for table in evidence)]
    return _joined(blocks)


def plan(
    found: Sequence[Decision],
    answers: Sequence[Answer],
    before: Sequence[str],
    after: Sequence[str],
) -> str:
    """Each decision, then the set-ups of each answer, and the verdict at each size."""
    unit, blocks = decisions.time_unit(found), [_paragraphs(before)]
    for decision in found:
        is_planned = any(answer.setups for answer in decision.answers)
        heading = [printable(decisions.headline(decision))] if is_planned else []
        sentences = decisions.grounds(decision, unit)
        blocks.append(
            "\n".join([*heading, *(_paragraph(x, indent="  " * is_planned) for x in sentences)])
        )
    warnings, shared = _warnings(answers)
    for answer, own in zip(answers, warnings, strict=True):
        if not answer.setups:
            blocks += _blocks(answer, own)
        else:
            table = _indented(decisions.of_setups([answer], unit).about(answer.label).text())
            lines = [printable(answer.label), table, _paragraph(decisions.limit_of(answer))]
            blocks.append("\n".join([*lines, *(_paragraph(x, "- ") for x in own)]))
        blocks.append(_paragraph(decisions.about_ramp(answer, unit)))
        planned = answer.basis_of(PlannedRamp)
        blocks += _stages(planned.ramp) if planned and planned.ramp else []
    blocks += [decisions.of_verdicts(found).text(), _paragraphs([*shared, *after])]
    for ladder in filter(None, (answer.basis_of(NextLadder) for answer in answers)):
        words = _paragraph(wording.next_ladder(ladder), indent="")
        blocks.append(f"{words}\n\n  {shlex.join(ladder.next_command)}")
    return _joined(blocks)


def rungs(plan: Mapping[str, Any]) -> str:
    """What a ladder would train, and what to expect of it."""
    rows: list[Row] = [
        {
            "model size": rung["model_size"],
            "parameters": amount(rung["parameters"]),
            f"{plan['unit']} a run": amount(rung["data"]),
            "runs": rung["runs"],
            "share of the run": f"{rung['share']:.2%}",
        }
        for rung in plan["rungs"]
    ]
    notes = [
        f"That is {sum(x['share'] for x in plan['rungs']):.2%} of the run, if it makes all those "
        f"runs. Expect an interval that spans a factor of about {plan['interval_factor']:.0f}."
    ]
    if plan["is_guess"]:
        notes.append(
            "This takes the largest model for that of the run, and parameters to grow as the "
            "square of the size. The ladder measures them first, and then chooses its rungs."
        )
    passes = {"A rung": max(x["passes"] for x in plan["rungs"]), "The larger run": plan["passes"]}
    notes += [
        f"{which} would repeat the training data, in {count:,.1f} passes."
        for which, count in passes.items()
        if count > 1.05
    ]
    return _joined([ReportTable.of("rungs", "", rows).text(), _paragraphs(notes)])


def _warnings(answers: Sequence[Answer]) -> tuple[list[list[str]], list[str]]:
    """Each answer's own warnings, and those that all share, which are said once."""
    warnings = [wording.main_warnings(answer) for answer in answers]
    shared = [x for x in warnings[0] if all(x in own for own in warnings)] if answers[1:] else []
    return [[x for x in own if x not in shared] for own in warnings], shared


def details(answers: Sequence[Answer]) -> str:
    """Each answer's other tables, its grounds, and the warnings that the summary leaves out."""
    blocks = []
    for answer in answers:
        names = (name for name in tables.OF_ANSWERS if name not in _LEADING_TABLES)
        own = [*(_table(name, answer) for name in names), _paragraph(answer.verdict)]
        own.append("\n".join(_paragraph(x, "- ") for x in wording.other_warnings(answer)))
        blocks.append(f"{printable(answer.label)}\n{_joined(own)}")
    return _joined(blocks)


def _blocks(answer: Answer, warnings: Sequence[str]) -> Iterator[str]:
    # The setting stands on a line of its own, which is not wrapped, so that it can be copied.
    setting, _, rest = answer.recommendation.partition(". To ")
    advice = (
        [f"  {printable(setting)}.", _paragraph(f"To {rest}")] if rest else [_paragraph(setting)]
    )
    yield "\n".join([printable(answer.label), *advice, *(_paragraph(x, "- ") for x in warnings)])
    found = answer.basis_of(FoundRamp)
    if found and found.ramp:
        yield from _stages(found.ramp)
    else:
        yield _indented(tables.doublings(answer).text())
    if answer.basis_of(LawFit) and answer.law:
        yield f"{_paragraph(f'The law: {wording.formula(answer)}')}\n{_table('law', answer)}"
        yield f"{_paragraph(wording.backtest_sentence(answer))}\n{_table('backtest', answer)}"


def _stages(ramp: Ramp) -> list[str]:
    rate = f", with --lr {ramp.learning_rate:.10g}" if ramp.learning_rate else ""
    return [_indented(str(ramp)), f"  As a batch size: {as_text(ramp)}{rate}"]


def _table(name: str, answer: Answer) -> str:
    return _indented(tables.about_answers(name, [answer]).about(answer.label).text())


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


def _paragraphs(notes: Sequence[str]) -> str:
    return "\n".join(_paragraph(note, indent="") for note in notes)


def _paragraph(text: str, bullet: str = "", indent: str = "  ") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent + bullet,
        subsequent_indent=indent + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _joined(blocks: Sequence[str]) -> str:
    return encodable("\n\n".join(filter(None, blocks)))
