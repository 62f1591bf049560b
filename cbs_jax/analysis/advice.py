"""What the runs cannot tell, which to run next, and the recommendation, in words."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from cbs_jax.analysis.headline import recommend
from cbs_jax.analysis.limits import size_within, spikes
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import Caveat, CheapestSizeCaveat, CriticalSizeCaveat, GroupFit
from cbs_jax.analysis.sample import by_batch_size
from cbs_jax.analysis.selection import FEWEST_SIZES
from cbs_jax.analysis.text import number, span
from cbs_jax.analysis.use import round_size, setting_at

# A caveat, and the batch sizes whose runs would lift it.
_Doubt = tuple[str, Sequence[float]]

AFTER_DIVERGING = (
    "check that the data and the initial loss are finite, then lower the learning rate"
)
_FLAT_RATIO = 4
_VAGUE_RATIO = 4
_POOR_RESIDUAL = 0.2


def advise(group: GroupFit, every_rate: Sequence[Observation], question: Question) -> GroupFit:
    """Adds the setting to use, and the words. `every_rate` has the runs that an envelope omits."""
    doubts = [*_about_runs(group), *_about_range(group), *_about_answers(group)]
    if group.is_envelope:
        doubts += _about_rates(group, every_rate)
    if uneven := spikes(group.points, question.overhead):
        caveat = f"N is far higher at b = {_list(uneven)} than on both sides; check those runs."
        doubts.append((caveat, uneven))
    wanted = (size for _, sizes in doubts for size in sizes if 1 <= size <= question.largest_batch)
    group = dataclasses.replace(
        group,
        caveats=tuple(x if isinstance(x, Caveat) else Caveat(x) for x, _ in doubts),
        next_batch_sizes=tuple(sorted(set(map(round, wanted)))),
    )
    if not (tradeoff := group.tradeoff):
        return dataclasses.replace(group, recommendation=_without_answer(group))
    limit, b_star = group.recommended, group.b_star
    size = size_within(limit, b_star, tradeoff, _reached(group), question, group.points)
    use = setting_at(size, _suited(group, every_rate), question.hyper_scaling) if size else None
    return dataclasses.replace(
        group,
        use=use,
        caveats=(*group.caveats, *map(Caveat, _about_rate_between(group, every_rate, size))),
        doublings=tradeoff.doublings(size or round_size(int(limit.value or 0))),
        recommendation=recommend(use, limit, b_star, tradeoff, question.of_runs(every_rate)),
    )


def _suited(group: GroupFit, every_rate: Sequence[Observation]) -> list[Observation]:
    """The runs whose rates suit their sizes: they arrived first, or had no rival to beat."""
    rivals = by_batch_size(every_rate)
    alone = {size for size, runs in rivals.items() if len({x.learning_rate for x in runs}) == 1}
    return [run for run in group.observations if run.reached or run.batch_size in alone]


def _list(sizes: Iterable[int]) -> str:
    words = [str(size) for size in sizes]
    return ", ".join(words if len(words) <= 12 else [*words[:10], "...", words[-1]])


def _reached(group: GroupFit) -> list[int]:
    return [point.batch_size for point in group.points if point.steps]


def _searched(group: GroupFit) -> bool:
    """Whether its runs were chosen to be few."""
    return any(run.searched or run.stopped for run in group.observations)


def _beyond(group: GroupFit, size: int, factor: float) -> list[float]:
    """Two more sizes in one direction, or the size halfway to one that failed there."""
    tried = [point.batch_size for point in group.points]
    further = [other for other in tried if (other - size) * (factor - 1) > 0]
    if not further:
        return [size * factor, size * factor**2]
    nearest = min(further, key=lambda other: abs(other - size))
    halfway = round_size(round(1.1 * math.sqrt(size * nearest)))
    if not min(size, nearest) < halfway < max(size, nearest):
        halfway = round(math.sqrt(size * nearest))
    return [] if halfway in tried else [halfway]


def _about_runs(group: GroupFit) -> Iterator[_Doubt]:
    points = group.points
    if censored := [p for p in points if p.reached + p.diverged < p.runs]:
        if bounded := [p.batch_size for p in censored if p.steps or p.at_least]:
            how = "were stopped or fell short" if _searched(group) else "fell short of the target"
            yield f"Runs at b = {_list(bounded)} {how}, and count as bounds.", ()
        if unknown := [p.batch_size for p in censored if not (p.steps or p.at_least or p.diverged)]:
            yield f"Runs at b = {_list(unknown)} have no steps, and do not bound the curve.", ()
    if diverged := [p.batch_size for p in points if p.diverged]:
        caveat = (
            f"Runs diverged at b = {_list(diverged)}. The curve describes the others, and leaves "
            "out any size at which most diverged."
        )
        yield caveat, ()
    if any(run.reached and run.steps == 0 for run in group.observations):
        yield "Some runs met the target before their first step; choose a tighter target.", ()
    elif any(point.steps == 1 for point in points[:1]):
        yield "One step met the target even at the smallest size; choose a tighter target.", ()


def _about_range(group: GroupFit) -> Iterator[_Doubt]:
    reached = _reached(group)
    if not reached:
        yield "No batch size reached the target.", ()
        return
    smaller, larger = _beyond(group, reached[0], 0.5), _beyond(group, reached[-1], 2)
    if len(reached) < FEWEST_SIZES + 1 and not _searched(group):
        caveat = f"Too few batch sizes reached the target ({len(reached)}) to show N's shape."
        yield caveat, [*smaller, *larger]
    if group.recommended.edge == "upper":
        caveat = (
            f"N is still near its least at b = {reached[-1]}, the largest size that reached the "
            "target, so the limit may be larger."
        )
        yield caveat, larger
    elif group.b_star.edge == "lower" and reached[0] > 1:
        caveat = (
            f"N is least at the edge, b = {number(group.b_star.value)}. A smaller size may need "
            "fewer examples still, which would lower b⋆ and the limit."
        )
        yield caveat, smaller


def _about_answers(group: GroupFit) -> Iterator[_Doubt]:
    least, recommended = group.b_star_measured.interval, group.recommended
    if least and least[1] and least[1] >= _FLAT_RATIO * least[0]:
        caveat = f"N is flat, within the noise, from b = {span(least)}, so b⋆ says little."
        yield CheapestSizeCaveat(caveat), ()
    if recommended.value and recommended.edge != "upper":
        # Halves of octaves, so that the sizes are round and can be new.
        octave = 2 ** math.floor(math.log2(recommended.value))
        nearby = [octave, 1.5 * octave, 2 * octave]
        low, high = recommended.interval or (0, None)
        largest = _reached(group)[-1]
        if high is None:
            yield "These runs set no upper bound on the limit.", _beyond(group, largest, 2)
        elif high > _VAGUE_RATIO * low:
            yield f"The limit is uncertain by over a factor of {_VAGUE_RATIO}; add seeds.", nearby
        elif recommended.value > largest:
            yield "The limit is above any size that reached the target; confirm it.", nearby
    residual = next((form.residual for form in group.forms if form.name == "mccandlish"), 0)
    if residual > _POOR_RESIDUAL:
        caveat = (
            "b_crit and b_overhead rest on McCandlish's form, which fits these runs poorly "
            f"(residual {residual:.2f})."
        )
        yield CriticalSizeCaveat(caveat), ()
    elif group.b_crit.interval and group.b_crit.interval[1] is None:
        caveat = "K shows no clear sign of levelling off, so b_crit has no upper bound."
        yield CriticalSizeCaveat(caveat), _beyond(group, _reached(group)[-1], 2)


def _about_rates(group: GroupFit, every_rate: Sequence[Observation]) -> Iterator[_Doubt]:
    tried = {
        size: sorted({run.learning_rate for run in runs if run.learning_rate is not None})
        for size, runs in by_batch_size(every_rate).items()
    }
    if all(len(rates) < 2 for rates in tried.values()):
        yield "Each batch size was run at one learning rate, so the rates are not tuned.", ()
        return
    for end, word in ((0, "lowest"), (-1, "highest")):
        at_edge = [
            point.batch_size
            for point in group.points
            if point.steps
            and len(rates := tried[point.batch_size]) > 1
            and point.learning_rate == rates[end]
        ]
        if at_edge:
            yield f"At b = {_list(at_edge)} the best rate is the {word} that was tried.", ()


def _about_rate_between(
    group: GroupFit, every_rate: Sequence[Observation], size: int | None
) -> Iterator[str]:
    """A rule of scaling gives the rate between two sizes, but a tuning only suggests it."""
    rivals = by_batch_size(every_rate)
    is_tuned = any(len({run.learning_rate for run in runs}) > 1 for runs in rivals.values())
    if size and is_tuned and size not in _reached(group):
        yield f"The rate for b = {size} is a guess from the best rates of the sizes beside it."


def _without_answer(group: GroupFit) -> str:
    if reached := _reached(group):
        following = group.next_batch_sizes
        cure = f"run b = {_list(following)}" if following else "train the others for longer"
        return f"No recommendation yet: only b = {reached[0]} reached the target, so {cure}."
    cure = "train for longer, loosen the target or change the learning rate"
    if all(run.stopped for run in group.observations):
        cure = "every run was stopped short of the target, so allow more time or a larger budget"
    elif all(run.diverged for run in group.observations):
        cure = f"every run diverged, so {AFTER_DIVERGING}"
    answered = (rung.target for rung in group.looser_targets if rung.recommended.value)
    offer = next((f" These runs can answer for --target {x:g}." for x in answered), "")
    return f"No recommendation: {cure}.{offer}"
