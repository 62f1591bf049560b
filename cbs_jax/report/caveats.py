"""The sentence for each kind of `Caveat`. They name flags, so that every reader sees the same."""

import string
from typing import Any

from cbs_jax.core.answer import Caveat
from cbs_jax.text import amount, counted, number

_MOST_SIZES, _MOST_PLACES = 12, 3
_LIMIT = "the largest efficient size"
_AFTER_DIVERGING = (
    "check that the data and the initial loss are finite, then lower the learning rate"
)
_WHAT_IS_A_STEP = (
    "Does a step count optimizer updates? If it counts micro-batches or examples, report updates."
)
_SHORT_SCHEDULE = (
    "by step {step:,}, long before the run ended. Is the schedule too short for those sizes? Let "
    "it span each run, by total_steps in a factory or {{max_steps}} in a command."
)
_GO_ON = "repeat the command to go on, with a larger --budget if it has one."

# Warnings, each of which stands alone.
_STEPS_WARNINGS = {
    "fell short": "Runs at b = {sizes} fell short of the target, and count as bounds.",
    "stopped or fell short": "Runs at b = {sizes} were stopped or fell short, and count as bounds.",
    "no steps": "Runs at b = {sizes} measured nothing, and are left out.",
    "diverged and left out": (
        "Runs diverged at b = {sizes}. The curve describes the others, and leaves out any size at "
        "which most diverged."
    ),
    "met before training": (
        "Some runs met the target before their first step; choose a tighter target."
    ),
    "met in one step": "One step met the target even at the smallest size; choose a tighter one.",
    "none reached": "No batch size reached the target.",
    "few sizes": "Too few batch sizes reached the target ({count}) to show N's shape.",
    "efficient at the largest": (
        "N is still near its least at b = {size}, the largest size that reached the target, so "
        "larger ones may be efficient too."
    ),
    "cheapest at the smallest": (
        "N is least at the edge, b = {size:size}. A smaller size may need fewer examples still, "
        "which would lower every answer."
    ),
    "flat": "N is flat, within the noise, from b = {low:size} to {high:size}, so b⋆ says little.",
    "no upper bound": f"These runs set no upper bound on {_LIMIT}.",
    "vague": "The largest efficient size is uncertain by over a factor of {factor}; add seeds.",
    "above all that reached": (
        "The largest efficient size is above any size that reached the target; confirm it."
    ),
    "poor form": (
        "b_crit and b_overhead rest on McCandlish's form, which fits these runs poorly (residual "
        "{residual:.2f})."
    ),
    "no knee": "K shows no clear sign of levelling off, so b_crit has no upper bound.",
    "spikes": "N is far higher at b = {sizes} than on both sides; check those runs.",
    "one rate at each size": (
        "Each batch size was run at one learning rate, so the rates are not tuned."
    ),
    "best rate at an end": "At b = {sizes} the best rate is the {side} that was tried.",
    "per device": (
        "These sizes are per device, since the logs record no number of devices. If the runs had "
        "several, or unrecorded accumulation, give their number as --devices; if not, --devices 1."
    ),
    "nominal batch": (
        "The trainer accumulates a smaller batch up to nbs = {nominal}, so set {settings}."
    ),
    "rate between sizes": (
        "The rate for b = {size} is a guess from the best rates of the sizes beside it."
    ),
}
_LOSS_WARNINGS = {
    "least loss at the smallest": (
        "The loss is least at the smallest size run; a smaller one may lower every answer."
    ),
    "good at the largest": (
        "The loss is still near its least at b = {size}, the largest size run, so larger ones may "
        "be efficient too."
    ),
    "noise unknown": "No size has two seeds, so the noise is unknown.",
    "noise judged": "No size has two seeds, so the noise is only judged, and not measured.",
    "few steps": (
        "b = {size} takes only {steps:step}, too few to anneal or to use the whole budget; raise "
        "the budget."
    ),
    "diverged": "Runs diverged at b = {sizes}.",
}
_PILOT_WARNINGS = {
    "pilot does not know": (
        "This pilot does not know the size, which may be anywhere from {low} to {high}. To find "
        "it, run cbs-jax search with the same options."
    ),
    "annealed": (
        "The rate of {name} anneals over each run's budget, so this answer depends on that budget "
        "as well as on the target. To judge annealed runs, give --fixed-examples or --fixed-tokens "
        "instead."
    ),
    "short pilot": (
        "The pilot took under {steps} steps, so the start of training may have bent the prediction."
    ),
    "rate guessed": "The rate is a guess from those of other sizes; tune it at this one.",
    "at an end of the offer": (
        "The largest efficient size is the {side} on offer, so it may lie beyond."
    ),
}
_RAMP_WARNINGS = {
    "no ramp tried": "No ramp was tried, since under two constant sizes gave a sound result.",
    "ramp unfinished": "No ramp has been measured yet.",
    "ramp does not divide": (
        "The ramp that was found has sizes that are no multiples of {multiple}; find another with "
        "that --multiple-of."
    ),
    "ramp is costly": (
        "That constant size is above the largest efficient one, {size:.0f}, so the ramp may cost "
        "over {overhead:.0%} more data. A smaller --overhead gives a gentler one."
    ),
    "ramp needs seeds": "More seeds would narrow the interval, and keep these runs.",
    "ramp has little room": (
        "Sizes near the largest on offer are efficient, which leaves little room; give larger ones."
    ),
    "ramp against one rate": (
        "Every constant size had the one rate. With --lr-scaling tuned, each has its best."
    ),
    "ramp includes the rule": "The factors include the rule {rule}; do not apply it again.",
    "ramp needs text": (
        "Use a constant size. Ramps are known to pay only for language models, and have lost on "
        "others. If this is one, give --tokens-per-example; if not, cbs-jax ramp can measure one."
    ),
    "ramp needs adam": (
        "Use a constant size. Ramps are known to pay only with Adam, AdamW and Muon; cbs-jax ramp "
        "can measure one for this optimizer."
    ),
    "ramp needs a budget": (
        "Use a constant size. Ramps are known to pay only on a fixed budget, over which the rate "
        "decays; cbs-jax ramp can measure one for this run."
    ),
    "ramp needs a limit": (
        "Use a constant size. A ramp needs the largest efficient size and the run's data, which "
        "this evidence does not give."
    ),
    "ramp was measured": "Use a constant size. This study measured a ramp, and it did not win.",
    "ramp has no room": (
        "Use a constant size. A ramp would have to start far below a batch of "
        "{limit:size}, but every batch here is a multiple of {unit}."
    ),
    "ramp has few steps": "Use a constant size. A ramp would have under {steps} steps.",
    "ramp scales settings": "Each stage also had its own settings, by the rule {rule}.",
}
_LAW_WARNINGS = {
    "scales left out": (
        "The fit leaves out {count:scale} at which under {sizes} sizes have a finite result."
    ),
    "untuned left out": (
        "The fit leaves out {count:result} whose rates were all far from the best: {places:places}."
    ),
    "wild left out": (
        "The fit leaves out {count:result} that lay far off the surface: {places:places}."
    ),
    "no law of rates": (
        "The rates follow no power law, and at most sizes none was tried on both sides of the "
        "best. So there is no rate to give, and tuned rates could move the size; fill in the grid "
        "of rates."
    ),
    "only the cheapest": (
        "The largest efficient size is unknown, so this is the cheapest size: {reason}."
    ),
    "reference is expensive": (
        "b_overhead takes b = {size} to be cheap, and it is not; lower --reference-batch to use "
        "that answer."
    ),
    "confounded": (
        "Parameters and data changed together in these sweeps, so they cannot be told apart. "
        "Off their line, the law rests on published exponents."
    ),
    "one scale": (
        "One scale cannot show how the size grows, so the exponents are the published ones, "
        "from language models. A sweep on a quarter of the data would test them."
    ),
    "published laws": (
        "No run of yours was measured. The sizes are from Li et al. 2025 (arXiv 2503.04715) and "
        "Bergsma et al. 2025 (arXiv 2505.13738), and the rate from the first. They assume a dense "
        "transformer, AdamW with a tuned and annealed rate, and one pass over the data. On "
        "one other family they were 3 to 17 times too large."
    ),
    "price assumed": (
        "The runs do not show what less data costs, so that is taken from published language "
        "models. A run of the best size on half of the data would measure it."
    ),
    "repeats data": (
        "That run would make {passes:,.1f} passes over the training data, and the law does not "
        "allow for repeats."
    ),
    "no trend": "Two budgets or two models cannot show whether the law bends; add a third.",
    "backtest missed": "The backtest missed by a factor of {factor:.1f}, so the law may not hold.",
    "law is vague": "The interval spans a factor of {factor:,.0f}; add seeds or a larger scale.",
    "law cannot tell": "The interval is too wide to draw a size from; add seeds or a larger scale.",
    "rates not tuned": (
        "At most sizes no rate was tried on both sides of the best, so the rate only follows those "
        "that were run, and the answer holds for them."
    ),
    "may diverge": (
        "In the largest sweep every size from {size} on diverged, so this one may as well."
    ),
    "sizes diverged": (
        "At {lost} of the sweeps' {tried} sizes the runs diverged, which no law predicts."
    ),
}
_HOW_TO_TIME = (
    "Timings do not carry to other models or counts of devices, and about 50 steps make one. Give "
    "--step-times the folder of BatchSizeCallback's logs, or a table of devices, microbatch_size, "
    "accumulation and seconds_per_step"
)
_PLAN_WARNINGS = {
    "slower on these devices": (
        "On the devices that were timed, b = {size} takes {share:.0%} longer to the same loss. It "
        "is efficient in data, so more devices could use it."
    ),
    "no timings": "For hours on {devices:device}, time {splits:splits} there.",
    "too many devices": (
        "On {devices:device}, even the smallest batch is beyond the largest efficient size, "
        "{limit}, and so wastes data. Fewer devices would not."
    ),
    "how to time": f"{_HOW_TO_TIME}.",
    "no devices": "For hours and costs, give --device-counts, which names the timings to take.",
    "more timings": (
        "On {devices:device}, the timings leave a doubt, and the plan counts on the slower case. "
        "To settle it, time {splits:splits}."
    ),
    "devices unknown": (
        "The runs do not say how many devices they had, so their times count as those of one. If "
        "they had more, give --step-times."
    ),
    "memory unknown": "Nothing says what fits on a device; to accumulate, give --microbatch-size.",
    "nothing divides": (
        "No batch size that the evidence supports, from {smallest} to {largest}, divides over "
        "{devices:device}. Give another of --device-counts, or run a size that is a multiple of it."
    ),
    "no multiple divides": (
        "No batch size that the evidence supports, from {smallest} to {largest}, divides over "
        "{devices:device} and is a multiple of --multiple-of. Change one of those two."
    ),
    "fastest at the largest": (
        "On {devices:device}, the fastest size is about the largest that the evidence covers, so a "
        "larger one may be faster still."
    ),
    "steps unknown": (
        "The steps are unknown, and so are the hours. Give --tokens-per-example, or add a column "
        "of the examples that each run had."
    ),
    "only the best size": (
        "What other sizes cost in data is unknown, so the set-ups keep near the best one."
    ),
}

# Refusals, each of which follows "No recommendation:", or is the message of an error.
_FIT_REFUSALS = {
    "target for a fixed budget": (
        "these runs had a fixed budget, and are judged at their ends; drop the target"
    ),
    "tighter target": (
        "the runs stopped at {own:g}, so they cannot tell about {asked:g}; give a looser target, "
        "or scan again"
    ),
    "too many groups": (
        "the runs fall into {count:,} groups and learning rates, and the limit is {most}; group by "
        "fewer columns, or fit a part of the runs"
    ),
    "too many sizes": (
        "found {count:,} different batch sizes and the limit is {most:,}; check that the right "
        "column is read as the batch size"
    ),
    "one size reached": "only b = {size} reached the target, so run b = {sizes}",
    "one size reached, none to add": (
        "only b = {size} reached the target, so train the others for longer"
    ),
    "not ended": "the runs have not ended yet",
    "all stopped": "every run was stopped short of the target; allow more time or budget",
    "all diverged": f"every run diverged, so {_AFTER_DIVERGING}",
    "all fell short": "train for longer, loosen the target or change the learning rate",
    "no final loss": "no size has a final loss, since its runs diverged or have not ended",
    "one final loss": "only one batch size has a final loss; add some to compare",
    "loss froze": "at b = {sizes} the loss stopped moving " + _SHORT_SCHEDULE,
    "schedule ended": "at b = {sizes} the rate had decayed " + _SHORT_SCHEDULE,
    "reports spaced by size": (
        "reports come every {gap:,} steps at b = {small}, and every {wider:,} at b = {large}. "
        + _WHAT_IS_A_STEP
    ),
    "steps do not fall": (
        "the steps do not fall from b = {small} to {large}. "
        + _WHAT_IS_A_STEP
        + " If it does, these sizes are all too large to gain anything; try smaller ones."
    ),
    "steps turn upwards": (
        "the steps fall in proportion up to b = {size}, and rise after it. " + _WHAT_IS_A_STEP
    ),
    "examples plunge": (
        "b = {size} needs far fewer examples than the smaller sizes. Is its loss divided by the "
        "number of micro-batches? Report the mean over the batch."
    ),
}
_PILOT_REFUSALS = {
    "pilot diverged": "the pilot diverged; lower the rate, or try a larger --pilot-batch",
    "pilot exhausted": (
        "the pilot ran out of epochs or steps short of the target; allow it more, loosen the "
        "target or try another --pilot-batch"
    ),
    "pilot stopped": f"the pilot was stopped short of the target; {_GO_ON}",
    "pilot running": f"the pilot has not ended; {_GO_ON}",
    "pilot has runs to go": f"the pilot's other runs have not ended; {_GO_ON}",
    "pilot too short": (
        "the pilot took fewer than {steps} steps, too few to show a trend; set a harder target, or "
        "a smaller --pilot-batch"
    ),
    "loss not falling": (
        "the loss was not clearly falling at the end of the pilot, so noise or a plateau decided "
        "its length; try a larger --pilot-batch, or use search"
    ),
    "no gradient noise": (
        "the statistics hold no measure of the gradients' noise; in your own loop, take gradients "
        "with cbs_jax.value_and_grad and pass its noise to update"
    ),
    "rate on a schedule": "the rate follows a schedule, which sets the steps itself; use search",
    "no second size": "no second size reached the target to compare it with; use search",
    "one size on offer": "one batch size leaves nothing to choose; give a range of them",
    "no losses": "it needs the mini-batch loss of each step; pass them as losses=",
    "hidden rate": (
        "the optimizer hides its rate; track one of cbs_jax's with track_statistics(inner=...), or "
        "give estimate a Problem"
    ),
}
_LAW_REFUSALS = {
    "too many sweeps": (
        "the runs fall into {count:,} sweeps, and the limit is {most}; check that the runs of one "
        "sweep have the same parameters and data, or give a part of them"
    ),
    "sources disagree": (
        "two sources have different results for one run of {scale}; give repeats their own seeds, "
        "or keep one"
    ),
    "other unit": "these runs count {unit}; give --{unit}, or --tokens-per-example",
    "no sweep has a shape": (
        "no scale has results at {sizes} batch sizes; add sizes, or check that the runs have "
        "finite results, and those of one sweep the same parameters and data"
    ),
    "mixed objectives": "some sweeps have a target and others a fixed budget; give one kind",
    "mixed parameters": "only some sweeps say how many parameters they have; give them for all",
    "mixed lengths": (
        "the sweeps differ in the tokens of an example, or in whether they say; give those of one "
        "length, or a table with batch sizes in tokens and a tokens_per_example of 1"
    ),
    "mixed hyper_scaling": "the sweeps differ in their --hyper-scaling; give those of one rule",
    "too far": (
        "{scale} lies over a factor of {factor:,.0f} from the sweeps, such as {swept}; check the "
        "units, or sweep nearer to it"
    ),
    "parameters unknown": (
        "these runs do not say how many parameters their model has; add a column named parameters, "
        "or drop --parameters to predict for that same model"
    ),
    "scale incomplete": "the answer depends on the {missing} too; give --{missing}",
    "outside the published laws": (
        "the published laws are for language models of 5e7 parameters or more, on as many "
        "tokens and at least 1e9, in sequences of at least 256, which --tokens-per-example gives"
    ),
    "length unknown": "the published laws count a batch in tokens; give --tokens-per-example",
    "no smooth curve": "the runs fit no smooth curve in the batch size; check them with fit",
    "data has no price": (
        "no model's loss is seen to fall with more data, so no size can be priced in data; add a "
        "second budget for one of the models, or if there is one, check for overfitting"
    ),
    "above the sizes run": (
        f"in most sweeps {_LIMIT} lies above the largest size that was run; add larger sizes"
    ),
    "below the sizes run": (
        f"in most sweeps {_LIMIT} lies below the smallest size that was run; add smaller sizes"
    ),
    "unstable": (
        "with {scale} every size from {size} on diverged or failed, which no smooth law predicts; "
        "run those sizes at lower rates"
    ),
    "law leaves no steps": (
        "at {scale} the law leaves a run under {steps} steps, so it cannot hold there; check the "
        "units, or add sweeps nearer to that scale"
    ),
    "sde ends": (
        "the rule sde ends below the predicted size, {size:,}, where a decay would fall to 0; "
        "sweep under another --hyper-scaling"
    ),
}
_PLAN_REFUSALS = {
    "deadline needs hours": "a deadline needs hours. {wanted}",
    "deadline needs timings": "a deadline needs hours. {wanted} " + _HOW_TO_TIME,
    "timings of another model": (
        "the step times are of a model with {timed:amount} parameters, and do not carry to one "
        "with {wanted:amount}; time that model"
    ),
    "timings of another length": (
        "the step times are of sequences of {timed} tokens, and do not carry to {wanted}; time "
        "that length"
    ),
    "mixed timings": (
        "the step times differ in their {name} ({kinds}), and nothing says which is that of "
        "{label}; keep only its rows"
    ),
    "timings differ": (
        "the step times contradict each other: {quick:timing} takes both {quick.seconds:g} and "
        "{slow.seconds:g} seconds; keep one of them, or add a column optimizer if that differs"
    ),
    "more work is quicker": (
        "the step times contradict each other: {less:timing} takes {less.seconds:g} seconds, and "
        "{more:timing} only {more.seconds:g}; give the seconds of one whole update, without "
        "start-up"
    ),
}
SENTENCES = (
    _STEPS_WARNINGS
    | _LOSS_WARNINGS
    | _PILOT_WARNINGS
    | _RAMP_WARNINGS
    | _LAW_WARNINGS
    | _PLAN_WARNINGS
    | _FIT_REFUSALS
    | _PILOT_REFUSALS
    | _LAW_REFUSALS
    | _PLAN_REFUSALS
)


def sentence(caveat: Caveat) -> str:
    """A kind that is not listed here is its own sentence."""
    return _Formatter().format(SENTENCES.get(caveat.kind, caveat.kind), **caveat.values)


class _Formatter(string.Formatter):
    """Beside Python's own formats, it has those that the sentences above name."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in ("step", "scale", "result", "device"):
            return counted(value, format_spec)
        if format_spec in ("size", "amount"):
            return number(value) if format_spec == "size" else amount(value)
        if format_spec == "places":
            places = [f"b = {size} with {scale}" for size, scale in value[:_MOST_PLACES]]
            return "; ".join([*places, "and others"] if value[_MOST_PLACES:] else places)
        if format_spec == "timing":
            return f"{_split(value)} on {counted(value.devices, 'device')}"
        if format_spec == "splits":
            *first, last = map(_split, value)
            return f"{', '.join(first)} and {last}" if first else last
        if isinstance(value, Caveat):
            return sentence(value)
        if type(value) in (list, tuple):
            shown = value if len(value) <= _MOST_SIZES else [*value[:10], "...", value[-1]]
            return ", ".join(map(str, shown))
        return format(value, format_spec)


def _split(value: Any) -> str:
    parts = f" accumulated {value.accumulation} times" if value.accumulation > 1 else ""
    return f"a micro-batch of {value.microbatch_size}{parts}"
