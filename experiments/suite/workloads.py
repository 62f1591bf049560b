"""The suite's workloads. No method was designed or tuned on those that are held out."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cbs_jax as cbs
from experiments.suite import problems

# For a run to a target. The text's loss is evaluated on a sample, as a language model's would be.
_CAPS = {"max_epochs": 100, "max_steps": 50_000}
_RESNET_CAPS = _CAPS | {"eval_chunk": 125}
_TEXT_CAPS = {"max_epochs": 1, "eval_examples": 256, "eval_chunk": 32}


class Workload(NamedTuple):
    name: str
    problem: Callable[[], cbs.Problem]
    optimizer: str
    rate: float | None  # None for a rate that is tuned at each size.
    goal: float  # A loss to reach or, if it is an integer, a fixed budget of examples.
    smallest: int = 2
    largest: int = 2048
    caps: dict[str, Any] = _CAPS

    @property
    def options(self) -> dict[str, Any]:
        """What a scan, a search and an estimate are all given."""
        doublings = range((self.largest // self.smallest).bit_length())
        is_budget = isinstance(self.goal, int)
        return {
            "optimizers": self.optimizer,
            "learning_rates": self.rate,
            "lr_scaling": "none" if self.rate else "tuned",
            "batch_sizes": [self.smallest << doubling for doubling in doublings],
            "timing": False,
        } | ({"fixed_examples": self.goal} if is_budget else {"target": self.goal} | self.caps)


def workloads(cifar10: str, text: Path) -> tuple[list[Workload], list[Workload]]:
    """Those for development, and those held out. `cifar10` is a name or path for `load_data`."""

    def on(data: Callable[[], Any], model: str = "mlp", **shape: Any) -> Callable[[], cbs.Problem]:
        return lambda: problems.classifier(model, data(), **shape)

    def gpt(context: int, width: int, depth: int) -> Callable[[], cbs.Problem]:
        return functools.partial(problems.characters, text, context, width, depth)

    mnist = functools.partial(problems.digits, 2)
    photos, teacher = functools.partial(problems.cifar, cifar10), problems.teacher
    calm, noisy = (functools.partial(problems.quadratic, noise) for noise in (0.5, 2.0))
    default, markov = problems.default_problem, problems.language_model
    autoencoder, factorisation = problems.autoencoder, problems.factorisation
    development = [
        Workload("default-sgd", default, "sgd", 0.3, 0.1, 8, 1024),
        Workload("default-adam", default, "adam", 0.01, 0.1, 8, 1024),
        Workload("quadratic-sgd", calm, "sgd", 0.2, 0.15),
        Workload("noisy-quadratic-momentum", noisy, "momentum", 0.5, 2.03, 4, 4096),
        Workload("noisy-quadratic-adam", noisy, "adam", 0.03, 2.05, 4, 4096),
        Workload("logistic-mnist-sgd", on(mnist, hidden=()), "sgd", 0.1, 0.35, 1, 1024),
        Workload("logistic-cifar-adam", on(photos, hidden=()), "adam", 0.01, 1.65),
        Workload("mlp-mnist-sgd", on(mnist), "sgd", 0.3, 0.1),
        Workload("mlp-mnist-adam", on(mnist), "adam", 0.03, 0.05),
        Workload("mlp-cifar-momentum", on(photos), "momentum", 0.1, 1.0),
        Workload("mlp-teacher-adam", on(teacher), "adam", 0.01, 0.4),
        Workload("cnn-mnist-adam", on(mnist, "cnn"), "adam", 0.001, 0.25, 2, 1024),
        Workload(
            "resnet-mnist-momentum",
            problems.small_resnet,
            "momentum",
            0.3,
            0.2,
            4,
            1024,
            _RESNET_CAPS,
        ),
        Workload("transformer-adam", markov, "adam", 0.01, 1.45, 2, 1024),
        Workload("logistic-mnist-momentum-tuned", on(mnist, hidden=()), "momentum", None, 0.3),
        Workload("mlp-teacher-sgd-tuned", on(teacher), "sgd", None, 0.4),
        Workload("mlp-cifar-adam-tuned", on(photos), "adam", None, 1.4),
        Workload("mlp-mnist-adam-tuned", on(mnist), "adam", None, 0.1),
        Workload("mlp-cifar-sgd-tuned", on(photos), "sgd", None, 1.5),
        Workload("noisy-quadratic-adam-tuned", noisy, "adam", None, 2.05, 4, 4096),
        Workload("mlp-cifar-adam-budget", on(photos), "adam", 0.01, 40_000),
        Workload("mlp-mnist-momentum-tuned-budget", on(mnist), "momentum", None, 15_000),
        Workload("transformer-adam-budget", markov, "adam", 0.01, 30_000, 2, 1024),
        Workload("text-adam-budget", gpt(32, 32, 1), "adam", 0.01, 10_000, 1, 256),
    ]
    held_out = [
        Workload("autoencoder-sgd", autoencoder, "sgd", 0.03, 4.5),
        Workload("factorisation-adam", factorisation, "adam", 0.03, 0.06, 4, 4096),
        Workload("deep-mnist-heavy-ball", on(mnist, hidden=(48,) * 3), "heavy-ball", 0.03, 0.1),
        Workload("mlp-cifar-amsgrad", on(photos), "amsgrad", 0.003, 1.3),
        Workload("cnn-cifar-momentum", on(photos, "cnn"), "momentum", 0.1, 1.6, 2, 1024),
        Workload("text-adam", gpt(32, 96, 1), "adam", 0.003, 2.45, 1, 256, _TEXT_CAPS),
        Workload("autoencoder-adam-tuned", autoencoder, "adam", None, 4.0),
        Workload("factorisation-momentum-tuned", factorisation, "momentum", None, 0.08, 4, 4096),
        Workload("logistic-cifar-sgd-tuned", on(photos, hidden=()), "sgd", None, 1.75),
        Workload("transformer-adam-tuned", markov, "adam", None, 1.6, 2, 1024),
        Workload("mlp-teacher-adam-tuned-budget", on(teacher), "adam", None, 80_000),
        Workload("wide-text-adam-budget", gpt(32, 64, 2), "adam", 0.003, 6_000, 1, 256),
    ]
    return development, held_out
