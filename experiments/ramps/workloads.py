"""The workloads for `find_ramp`. None played a part in choosing the ramp's shape."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cbs_jax as cbs
from experiments.suite import problems

RESULTS = Path(__file__).parents[1] / "results" / "ramps"


class Workload(NamedTuple):
    """A study whose rate is tuned at each size, so that no ramp wins by a better rate alone."""

    name: str
    problem: Callable[[], cbs.Problem]
    optimizer: str
    goal: float  # A loss to reach or, if it is an integer, a fixed budget of examples.
    smallest: int
    largest: int

    @property
    def options(self) -> dict[str, Any]:
        doublings = range((self.largest // self.smallest).bit_length())
        goal = {"target": self.goal, "max_epochs": 100}
        return {
            "optimizers": self.optimizer,
            "lr_scaling": "tuned",
            "batch_sizes": [self.smallest << doubling for doubling in doublings],
            "timing": False,
            "statistics": False,
        } | ({"fixed_examples": self.goal} if isinstance(self.goal, int) else goal)


def saving(found: dict[str, Any] | None) -> str:
    """A comparison's steps saved, with its interval."""
    if found is None or found["steps_saved"] is None:
        return "none"
    saved = "≤ " * (found["steps_saved_edge"] == "upper") + f"{found['steps_saved']:z.0%}"
    ends = " to ".join(f"{100 * x:z.0f}" for x in found["steps_saved_interval"] or ())
    return f"{saved} ({ends})" if ends else saved


def workloads(cifar10: str, text: Path) -> list[Workload]:
    """`cifar10` is a name or path for `load_data`."""

    def on(data: Callable[[], Any], model: str = "mlp") -> Callable[[], cbs.Problem]:
        return lambda: problems.classifier(model, data())

    def gpt(context: int, width: int, depth: int) -> Callable[[], cbs.Problem]:
        return functools.partial(problems.characters, text, context, width, depth)

    mnist, photos = (
        functools.partial(problems.digits, 2),
        functools.partial(problems.cifar, cifar10),
    )
    warm = "(lr=0.01, b2=0.95, warmup_examples=1000)"
    return [
        Workload("transformer-adam", gpt(16, 32, 1), f"adam{warm}", 30_000, 4, 1024),
        Workload("resnet-momentum", problems.small_resnet, "momentum(lr=0.3)", 15_000, 8, 1024),
        Workload("mlp-cifar-adam", on(photos), "adam(lr=0.01)", 40_000, 4, 2048),
        Workload("mlp-teacher-sgd", on(problems.teacher), "sgd(lr=0.5)", 40_000, 2, 2048),
        Workload("markov-adam", problems.language_model, "adam(lr=0.01)", 1.5, 4, 1024),
        Workload("mlp-mnist-sgd", on(mnist), "sgd(lr=0.5)", 0.1, 2, 2048),
        Workload("deep-transformer-adamw", gpt(32, 32, 2), f"optax:adamw{warm}", 20_000, 2, 512),
        Workload("cnn-cifar-momentum", on(photos, "cnn"), "momentum(lr=0.1)", 30_000, 4, 1024),
        Workload("autoencoder-adam", problems.autoencoder, "adam(lr=0.003)", 4.0, 4, 2048),
    ]
