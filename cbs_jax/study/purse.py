"""What rungs a share of the larger run buys. Data is counted in that run's unit."""

from collections.abc import Iterator, Sequence

from cbs_jax.analysis.laws import allotting
from cbs_jax.analysis.laws.allotting import Allotment
from cbs_jax.core.answer import Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.sweep import Scale
from cbs_jax.errors import InputError, option
from cbs_jax.study.rungs import Models, Rung

# The most runs of a rung whose rate is held. A queue has fewer rounds, and so needs more runs.
_HELD_RUNS, _HELD_RUNS_IN_A_QUEUE, _RUNS_IN_A_QUEUE = 6, 9, 28
# At the smallest size, the steps that the last rung needs, and that make an earlier one worth it.
_STEPS_OF_THE_LAST, _STEPS_OF_THE_OTHERS = 80, 200


class Purse:
    """It refuses at once whatever it can tell that it could not finish.

    Attributes:
        probes: The rungs to run first, if a user's own trainer has to say how large it is.
        parameters: By the model's size. Those of such a trainer are a guess until it has learnt.
        length: How much of the data one example is.
    """

    def __init__(self, models: Models, question: Question, spend: float) -> None:
        self._models, self._question, self.spend = models, question, spend
        data, own = question.tokens or question.examples, models.parameters[models.sizes[0]]
        if not data:
            amounts = f"{option('tokens')} or {option('examples')}"
            raise InputError(f"a ladder spends a share of the larger run; give its {amounts}")
        if models.sizes[1:] and not question.parameters:
            raise InputError(f"the answer depends on the model too; give {option('parameters')}")
        if own and question.tokens and not models.length:
            raise InputError(f"this problem has no tokens; give {option('examples')}")
        self.parameters = models.parameters_for(question)
        self.length = models.length_for(question)
        whole = question.parameters or own or 1
        self.run = Scale(whole, data, "tokens" if question.tokens else "examples")
        self._cost = whole * data

        # Making these checks the options, so that none is refused after some have trained.
        probes = list(map(models.probe, models.sizes))
        self.probes = probes if not own and (question.parameters or question.tokens) else []
        options = probes[0].options
        tuned, held = allotting.RUNS, _HELD_RUNS
        self._shares: tuple[float, ...] = allotting.SHARES
        if options.queue:  # Its rounds are slow, so it has one rung.
            tuned, held, self._shares = _RUNS_IN_A_QUEUE, _HELD_RUNS_IN_A_QUEUE, self._shares[-1:]
        runs = tuned if options.lr_scaling == "tuned" else held
        self._runs = runs * len(options.seeds) * models.count_series(probes[0])

    def check_probe(self, probe: Rung, done: Sequence[Evidence]) -> None:
        """Raises if it could cost too much, as far as the probes that are `done` show."""
        lengths = (sweep.tokens_per_example or 1 for part in done for sweep in part.sweeps)
        length = max(lengths, default=1) if self._question.tokens else 1
        share = probe.scale.data * length / self.run.data
        if share > self._left(done):
            raise self._too_little(share * self._runs)

    def learn(self, probes: Sequence[Evidence]) -> None:
        """Takes in what the probes' runs have reported."""
        for rung, found in zip(self.probes, probes, strict=True):
            sweep = found.sweeps[0]
            if self._question.tokens:
                self.length = max(x.tokens_per_example or 0 for own in probes for x in own.sweeps)
            if self._question.parameters:
                self.parameters[rung.size] = sweep.parameters or self._question.parameters
        if not self.length:
            raise InputError(
                "the first runs did not report their tokens, so no cost can be told; check that "
                f"they train, or give {option('examples')} in place of {option('tokens')}"
            )

    def expected(self, done: Sequence[Evidence] = ()) -> list[Allotment]:
        """The rungs, if each makes all its runs. Raises if it could not afford one."""
        left, batch = self._left(done), self._models.batch_sizes[0] * self.length
        for first in range(len(self._shares) if left > 0 else 0):
            shares = self._shares[first:]
            rungs = allotting.expected_rungs(self.parameters, self.run, left, self._runs, shares)
            if rungs[0].data >= batch * (_STEPS_OF_THE_OTHERS if rungs[1:] else _STEPS_OF_THE_LAST):
                return rungs
        smallest = min(self.parameters, key=self.parameters.__getitem__)
        least = Allotment(
            smallest, self.parameters[smallest], batch * _STEPS_OF_THE_LAST, self._runs
        )
        if least.cost <= left * self._cost and 2 * least.data <= self.run.data:
            return [least]
        raise self._too_little(1.1 * (least.cost / self._cost + self.spend - left))

    def allotments(self, done: Sequence[Evidence]) -> Iterator[Allotment]:
        """Each rung in turn, from what is left. `done` has to gain each before the next."""
        expected = self.expected(done)
        shares = self._shares[-len(expected) :]
        for place, planned in enumerate(expected):
            cost = shares[place] / sum(shares[place:]) * self._left(done) * self._cost
            model = {planned.model_size: planned.parameters}
            yield allotting.allot(model, self.run, cost, self._runs)

    def _left(self, done: Sequence[Evidence]) -> float:
        return self.spend - (allotting.spent(Evidence.joining(done), self._question) or 0)

    def _too_little(self, needed: float) -> InputError:
        return InputError(
            f"a share of {self.spend:g} of that run cannot pay for one rung, of {self._runs} runs "
            f"on {_STEPS_OF_THE_LAST} batches of {self._models.batch_sizes[0]}; give "
            f"{option('spend')} {needed:.2g} or more, or a smaller model or batch size"
        )
