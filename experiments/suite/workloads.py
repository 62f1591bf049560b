"""The workloads. Every third is held out: no method was designed or tuned on it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cbs_jax as cbs
from experiments.suite.problems import (
    cifar,
    classifier,
    digits,
    language_model,
    quadratic,
    small_resnet,
    teacher,
)


class Workload(NamedTuple):
    name: str
    problem: Callable[[], cbs.Problem]
    optimizer: str
    rate: float | None  # None for a rate that is tuned at each size.
    target: float
    smallest: int = 2
    largest: int = 2048

    @property
    def options(self) -> dict[str, Any]:
        """What a scan, a search and an estimate are all given."""
        doublings = range((self.largest // self.smallest).bit_length())
        return {
            "optimizers": self.optimizer,
            "learning_rates": self.rate,
            "lr_scaling": "none" if self.rate else "tuned",
            "batch_sizes": [self.smallest << doubling for doubling in doublings],
            "target": self.target,
            "max_epochs": 100,
            "max_steps": 50_000,
            "timing": False,
        }


def workloads(cifar10: str) -> list[Workload]:
    """`cifar10` is a name or path for `load_data`."""

    def on(data: Callable[[], Any], model: str = "mlp", **shape: Any) -> Callable[[], cbs.Problem]:
        return lambda: classifier(model, data(), **shape)

    mnist, photos = functools.partial(digits, 2), functools.partial(cifar, cifar10)
    calm, noisy = functools.partial(quadratic, 0.5), functools.partial(quadratic, 2.0)
    return [
        Workload("quadratic-sgd", calm, "sgd", 0.2, 0.15),
        Workload("noisy-quadratic-momentum", noisy, "momentum", 0.5, 2.03, 4, 4096),
        Workload("noisy-quadratic-adam", noisy, "adam", 0.03, 2.05, 4, 4096),
        Workload("logistic-mnist-sgd", on(mnist, hidden=()), "sgd", 0.1, 0.35, 1, 1024),
        Workload("logistic-cifar-adam", on(photos, hidden=()), "adam", 0.01, 1.65),
        Workload("logistic-mnist-momentum-tuned", on(mnist, hidden=()), "momentum", None, 0.3),
        Workload("mlp-mnist-sgd", on(mnist), "sgd", 0.3, 0.1),
        Workload("mlp-mnist-adam", on(mnist), "adam", 0.03, 0.05),
        Workload("mlp-cifar-momentum", on(photos), "momentum", 0.1, 1.0),
        Workload("mlp-teacher-sgd-tuned", on(teacher), "sgd", None, 0.4),
        Workload("cnn-mnist-adam", on(mnist, "cnn"), "adam", 0.001, 0.25, 2, 1024),
        Workload("resnet-mnist-momentum", small_resnet, "momentum", 0.3, 0.2, 4, 1024),
        Workload("transformer-adam", language_model, "adam", 0.01, 1.45, 2, 1024),
        Workload("mlp-cifar-adam-tuned", on(photos), "adam", None, 1.4),
        Workload("mlp-teacher-adam", on(teacher), "adam", 0.01, 0.4),
    ]


def is_held_out(position: int) -> bool:
    return position % 3 == 2
