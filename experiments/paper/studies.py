"""The study files, and what the paper reports about its workloads."""

import dataclasses
from pathlib import Path

import cbs_jax as cbs
from cbs_jax.analysis.pilots import GUESSED_EPSILON, GUESSED_SIGMA2

EXPERIMENTS = Path(__file__).parents[1]
RESULTS = EXPERIMENTS / "results"

GRID = tuple(2**power for power in range(2, 15))
OPTIMIZERS = {"adam": "Adam", "heavy-ball": "Heavy ball", "momentum": "Momentum", "sgd": "SGD"}
RATE, EPOCHS = 1e-3, 200
# Each stopping rule, with the column that holds its K.
RULES = {"epoch-mean": "epoch_mean_steps", "full": "full_loss_steps"}
# The evaluation batches of the main studies, and of the runs that measure the full loss alone.
SMALL_EVAL_BATCH, LARGE_EVAL_BATCH = 125, 2500


@dataclasses.dataclass(frozen=True)
class Workload:
    """As the paper describes it. Those with no `study` are from Zhang et al. (2019)."""

    title: str
    n: int
    d: float
    estimate: int  # Equation (11), as the paper rounds it.
    b_star: int  # Adam's.
    study: str = ""


CIFAR = Workload("CIFAR-10, ResNet-20", 50_000, 1.1e7, 1600, 2048, "cifar10_resnet20")
MNIST = Workload("MNIST, ResNet-18", 60_000, 1.0e7, 2000, 1024, "mnist_resnet18")
BORROWED = (
    Workload("MNIST, CNN", 60_000, 7.7e6, 2000, 2048),
    Workload("CIFAR-10, ResNet-32", 50_000, 2.0e7, 1200, 1024),
)
MAIN = CIFAR, MNIST
STUDIES = CIFAR.study, MNIST.study, "betas", "schedules", "schedules_at_equal_steps"

Results = dict[str, cbs.Result]


def load_results(folder: Path) -> Results:
    """The published ones stand in for studies that `folder` lacks."""
    return {x: cbs.load((folder if (folder / x).exists() else RESULTS) / x) for x in STUDIES}


def published_stand_ins(folder: Path) -> list[str]:
    """The published results that stand in for those which `folder` lacks."""
    names = [*STUDIES, *(full_loss_folder(folder, x.study).name for x in MAIN)]
    return [name for name in names if (RESULTS / name).exists() and not (folder / name).exists()]


def full_loss_folder(folder: Path, study: str) -> Path:
    return folder / f"{study}_full_loss"


def full_loss_runs(folder: Path, study: str) -> list[cbs.Run]:
    """The runs with large evaluation batches: those in `folder`, or else the published ones."""
    kept = (full_loss_folder(x, study) for x in (folder, RESULTS))
    return next((list(cbs.load(x).runs) for x in kept if x.exists()), [])


def prediction_file(folder: Path, study: str) -> Path:
    return folder / "predictions" / f"{study}.json"


def equation_11(
    n: int, d: float, sigma2: float = GUESSED_SIGMA2, epsilon: float = GUESSED_EPSILON
) -> float:
    return cbs.theory.b_star_estimate(sigma2=sigma2, n=n, d=d, learning_rate=RATE, epsilon=epsilon)
