"""From whatever a user has, be it results, folders, logs or tables, to one result."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cbs_jax import hosts
from cbs_jax.analysis.laws.predicting import extrapolate
from cbs_jax.analysis.laws.unswept import predict_unswept
from cbs_jax.core.answer import Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.hardware import Timing, timings_of
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError, check_count, check_local, option
from cbs_jax.report.caveats import sentence
from cbs_jax.report.decisions import why_no_setup
from cbs_jax.report.result import Result
from cbs_jax.store import ladders
from cbs_jax.store.folder import Folder, read_study, study_of_table, write_atomically
from cbs_jax.study import running
from cbs_jax.study.comparable import check_comparable, name_of
from cbs_jax.study.kind import own_question, result_of

_PATH = str, os.PathLike


def load(folder: str | os.PathLike[str]) -> Result:
    path = check_local(folder)
    is_ladder = (path / ladders.RECORD).is_file()
    return result_of(ladders.read_ladder(path) if is_ladder else read_study(path))


def opened(source: Any, reading: dict[str, Any], **asked: Any) -> Result:
    """The result of a source, to the question of its study as `asked` changes that."""
    Question().changed(**asked)  # A bad value should not wait for the reading.
    first, *others = sources = _listed(source)
    if isinstance(first, Result) and not (others or reading):
        result = first
    elif _is_ladder(first) and not (others or reading):
        result = load(first)
    else:
        parts = _parts(sources, asked, reading, across_scales=False)
        named = [dataclasses.replace(part, prefix=name_of(part)) for part in parts]
        result = result_of(Evidence.joining(named) if parts[1:] else parts[0])
    return dataclasses.replace(result, question=result.question.changed(**asked))


def plan(
    source: Any,
    asked: dict[str, Any],
    reading: dict[str, Any],
    out: str | os.PathLike[str] | None,
    assume_unchanged: bool,
) -> Result:
    """The plan for the run that `asked` names, or else for the one that the source is about."""
    folder = None if out is None else check_local(out)
    question = Question().changed(**asked)
    if source is None:
        result = _unswept(question, reading).fit()
    elif question.names_a_run:
        result = predict(source, asked, reading, None, assume_unchanged)
    else:
        result = opened(source, reading, **asked).fit()
    has_setups = any(group.setups for group in result.groups)
    if not result.decisions and source is not None:
        raise InputError(f"there is nothing to plan from: {why_no_setup((), result.groups)}")
    if asked["hardware"].device_counts and result.decisions and not has_setups:
        raise InputError(why_no_setup(result.decisions, result.groups))
    if folder:
        from cbs_jax.report.page import PLAN, write_report

        write_report(result, folder, complete=False)
        write_atomically(folder / PLAN, json.dumps(result.to_dict(), indent=1))
    return result


def _unswept(question: Question, reading: dict[str, Any]) -> Result:
    if not (question.tokens or question.examples):
        raise InputError(
            f"give plan a study's folder, logs or a table of runs; or name a run, by "
            f"{option('parameters')}, {option('tokens')} and {option('tokens_per_example')}"
        )
    length = reading.get("tokens_per_example")
    unused = reading.keys() - {"tokens_per_example", "decimal"}
    if unused := unused | ({"target"} if question.target is not None else set()):
        raise InputError(f"{option(min(unused))} is for reading runs; give some, or drop it")
    if length is not None:
        length = check_count(option("tokens_per_example"), length)
    sweep = Sweep(FixedData(), [], tokens_per_example=length)
    return Result(Evidence.of_sweeps([sweep]), question, predict_unswept)


def timings_in(source: Any, decimal: str | None) -> list[Timing]:
    """The step times in some tables, logs or studies."""
    from cbs_jax.logs.step_times import read_step_times

    found = []
    for each in _listed(source):
        studies = _studies_in(each, is_read_as_table=False)
        own = [] if studies else read_step_times(each, decimal)
        for sweep in (sweep for study in studies for sweep in study.sweeps):
            labels, parameters = {"optimizer": sweep.runs[0].optimizer}, sweep.parameters
            own += [
                x._replace(labels=labels, parameters=parameters) for x in timings_of(sweep.runs)
            ]
        if not own:
            raise InputError(
                f"the study for {option('step_times')} has no timed runs; give a table"
            )
        found += own
    return found


def predict(
    source: Any,
    asked: dict[str, Any],
    reading: dict[str, Any],
    out: str | os.PathLike[str] | None,
    assume_unchanged: bool,
) -> Result:
    """The prediction for the larger run that `asked` names, with its files in `out`."""
    Question().changed(**asked)
    sources = _listed(source)
    folder = None if out is None else check_local(out)
    for path in (check_local(x) for x in sources if isinstance(x, _PATH)):
        if (path / ladders.UNFINISHED).exists():
            raise InputError(
                f"the ladder in {path} is unfinished; repeat it, or name its finished rungs"
            )
    parts = _parts(sources, asked, reading, across_scales=True)
    check_comparable([part for part in parts if part.options], assume_unchanged)
    evidence = dataclasses.replace(Evidence.joining(parts), folder=folder)
    return predicted(Result(evidence, own_question(evidence).changed(**asked), extrapolate))


def predicted(result: Result) -> Result:
    """Raises unless some group has a prediction, and writes the result's files."""
    groups = result.fit().groups
    if not groups:
        raise InputError("no run has ended yet")
    refusals = [group.refusal for group in groups if group.refusal]
    if len(refusals) == len(groups):
        reason = ". ".join([sentence(refusals[0]), *(x.rstrip(".") for x in groups[0].caveats)])
        if groups[1:]:
            reason = (
                f"no group of runs has a prediction, of {len(groups)} that differ in their "
                f"settings. {groups[0].label}: {reason}"
            )
        raise InputError(reason)

    def write(folder: Path) -> None:
        from cbs_jax.report.page import PREDICTION, check_free

        check_free(folder, result)
        write_atomically(folder / PREDICTION, json.dumps(result.to_dict(), indent=1))
        running.write_page(result)

    if folder := result.folder:
        hosts.decide(lambda: write(folder))
    return result


def _listed(source: Any) -> list[Any]:
    source = list(source) if isinstance(source, Iterator) else source
    if not isinstance(source, Sequence) or isinstance(source, str):
        return [source]
    if not source:
        raise InputError("there are no runs; give scans, their folders, logs or a table of runs")
    # A list of rows is one table, and a list of columns by name is several.
    return list(source) if all(map(_is_source, source)) else [source]


def _is_source(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(hasattr(x, "__len__") and not isinstance(x, str) for x in value.values())
    return isinstance(value, (*_PATH, Result)) or hasattr(value, "columns")


def _is_ladder(source: Any) -> bool:
    return isinstance(source, _PATH) and (check_local(source) / ladders.RECORD).is_file()


def _parts(
    sources: Sequence[Any], asked: dict[str, Any], reading: dict[str, Any], *, across_scales: bool
) -> list[Evidence]:
    """Each study, log or table once."""
    parts: dict[object, Evidence] = {}
    has_logs = False
    for source in sources:
        studies = _studies_in(source, is_read_as_table=bool(reading))
        for study in studies:
            parts.setdefault(study.folder.resolve() if study.folder else id(study), study)
        key = Path(source).expanduser().resolve() if isinstance(source, _PATH) else id(source)
        if not studies and key not in parts:
            has_logs = True
            options = reading | {"overhead": asked.get("overhead")}
            parts[key] = _logs(source, across_scales, options, Path.cwd(), asked.get("target"))
    if reading and not has_logs:
        raise InputError(
            f"{option(min(reading))} is for reading logs; drop it, or name a scan's runs.csv"
        )
    return [part.for_target(asked.get("target")) for part in parts.values()]


def _studies_in(source: Any, *, is_read_as_table: bool) -> Sequence[Evidence]:
    """A folder of studies, such as a ladder's, stands for them all."""
    if isinstance(source, Result):
        return source.evidence.parts or [source.evidence]
    if not isinstance(source, _PATH):
        return []
    path = check_local(source)
    if not is_read_as_table and (study := study_of_table(path)):
        return [study]
    inside = [file.parent for file in sorted(path.glob("*/settings.json"))]
    folders = [path] if Folder(path).holds_a_scan() else inside
    return [read_study(folder) for folder in folders if Folder(folder).holds_a_scan()]


def _logs(
    source: Any, across_scales: bool, reading: dict[str, Any], start: Path, target: float | None
) -> Evidence:
    """A relative path is from the folder `start`, which the process may have left since."""
    # Only logs need pandas.
    from cbs_jax.logs.reading import read_logs
    from cbs_jax.logs.scales import read_across_scales

    name = os.fspath(source) if isinstance(source, _PATH) else ""
    if name and start != Path.cwd():
        source = start / Path(name).expanduser()
    logs = (read_across_scales if across_scales else read_logs)(source, target=target, **reading)
    if all(isinstance(sweep.objective, Target) for sweep in logs.sweeps):
        again = functools.partial(_logs, source, across_scales, reading, start)
        logs = dataclasses.replace(logs, read_for=target, read_again=again)
    return dataclasses.replace(logs, name=name)
