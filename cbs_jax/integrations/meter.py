"""Counts what a PyTorch run trains on, and writes the lines that `logs.reports.Report` describes.

A count that cannot be known is NaN. So it stays unknown in any sum, and is left out of the line.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import random
import statistics
import sys
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

# Under fp16 the weights stay finite, so this many updates with no finite loss also mean divergence.
_PATIENCE = 10


@dataclasses.dataclass(kw_only=True)
class Meter:
    """Follows one start of a run. Every rank has one, and makes the same calls."""

    model: Any
    optimizers: Sequence[Any]
    folder: str
    is_rank_zero: bool
    processes: int
    replicas: int  # The groups of processes that train on different examples.
    devices_per_process: int = 1
    loader_size: float | None  # The examples that this process's loader draws for a batch.
    device: Any
    sum_over_ranks: Callable[[Any], Any]
    every: float | None  # The updates between reports. None is a tenth of those so far.
    step: int
    max_steps: float
    seed: float
    saved: Mapping[str, float]  # The `totals` that a checkpoint kept.
    size_varies: bool = False  # If so, a line has the size of the latest update.

    def __post_init__(self) -> None:
        start = math.nan if self.step else 0
        self._examples = self.saved.get("examples", start)
        self._tokens = self.saved.get("tokens", start)
        self._peak_rate = max(self.saved.get("learning_rate", 0), highest_rate(self.optimizers))
        self._reported = self.step
        self._microbatches: list[tuple[float, Any, Any]] = []
        self._shapes: deque[tuple[float, float, float]] = deque(
            maxlen=1 if self.size_varies else 25
        )
        self._are_rows_examples: bool | None = None
        self._starts_epoch = self.step == 0
        self._loss_sum = self._loss_count = self._updates_without_loss = 0
        self._has_diverged = False
        self._seconds: deque[float] = deque(maxlen=1000)
        self._clock = math.nan  # The first update includes starting up, and is not timed.
        self._name = f"cbs_jax-{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}-{uuid.uuid4().hex[:8]}.jsonl"

    @property
    def totals(self) -> dict[str, float]:
        rate = self._peak_rate or math.nan
        totals = {"examples": self._examples, "tokens": self._tokens, "learning_rate": rate}
        return {name: value for name, value in totals.items() if math.isfinite(value)}

    def is_due(self, *, is_last: bool) -> bool:
        gap = 1 if is_last else self.every or max(2, self._reported // 10)
        return self.step >= self._reported + gap

    def add_microbatch(self, counts: tuple[float, Any], loss: Any) -> None:
        self._microbatches.append((*counts, loss))

    def add_update(self, *, ends_epoch: bool) -> None:
        rows, tokens, given = zip(*self._microbatches, strict=True)
        self._microbatches.clear()
        self.step += 1
        if self._are_rows_examples is None and not ends_epoch:
            # A collator may pack its examples into one row, or put time first.
            self._are_rows_examples = self.loader_size in (None, rows[0])
        is_counted = self._are_rows_examples is not False
        sizes: Sequence[Any] = rows if is_counted else (self.loader_size,) * len(rows)
        losses = [float(loss) for loss in given if loss is not None]
        finite = list(filter(math.isfinite, losses))
        # A batch with no labels also has a NaN loss, so the weights decide.
        is_suspect = len(finite) < len(losses) if losses else self.step % _PATIENCE == 0
        is_broken = is_suspect and not _has_finite_weights(self.model)

        local = [sum(sizes), float(sum(tokens)), sum(finite), len(finite), len(losses), is_broken]
        size, token_count, loss_sum, finite_count, loss_count, broken = self.summed(local)
        copies = self.processes // self.replicas
        self._examples += size / copies if is_counted else math.nan
        self._tokens += token_count / copies
        self._loss_sum += loss_sum
        self._loss_count += finite_count
        self._peak_rate = max(self._peak_rate, highest_rate(self.optimizers))
        # An epoch's last update takes what is left, and so says nothing of the batch size.
        if self._starts_epoch or not ends_epoch:
            microbatch = _usual(sizes) / self.devices_per_process
            self._shapes.append((size / copies, microbatch, len(sizes)))
        self._starts_epoch = ends_epoch
        if not math.isnan(self._clock):
            self._seconds.append(time.perf_counter() - self._clock)
        self._clock = time.perf_counter()

        is_lost = loss_count > 0 and finite_count == 0
        self._updates_without_loss = self._updates_without_loss + 1 if is_lost else 0
        if (broken or self._updates_without_loss >= _PATIENCE) and not self._has_diverged:
            self._has_diverged = True
            self.report(math.nan)

    def summed(self, values: list[float]) -> list[Any]:
        if self.processes == 1:
            return values
        local = torch.tensor(values, dtype=torch.float64, device=self.device)
        return list(self.sum_over_ranks(local).tolist())

    def report_training_loss(self) -> None:
        if self._loss_count:
            warn("there is no held-out data, so the mean training loss is reported")
            self.report(self._loss_sum / self._loss_count, held_out=False)
        else:
            warn("there is no held-out data, and the training step returned no finite loss")

    def report(self, loss: float, *, held_out: bool = True) -> None:
        """Only the first loss of a step counts."""
        if not math.isnan(self._clock):
            self._clock = time.perf_counter()  # An evaluation is no part of the next update.
        if self.step == self._reported:
            return
        self._reported = self.step
        self._loss_sum = self._loss_count = 0
        if self.is_rank_zero:
            line = {"step": self.step, "loss": float(loss), "held_out": held_out}
            self._write(json.dumps(line | self._fields()))

    @contextlib.contextmanager
    def undisturbed(self, generators: Iterable[Any] = ()) -> Iterator[None]:
        """An evaluation in here leaves the random state, the modules' modes and the clock alone."""
        elapsed = time.perf_counter() - self._clock
        with contextlib.ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            if "numpy" in sys.modules:
                numpy_random = sys.modules["numpy"].random
                undo.callback(numpy_random.set_state, numpy_random.get_state())
            for generator in (torch.default_generator, *generators):
                undo.callback(generator.set_state, generator.get_state())
            if self.device.type in ("cuda", "mps", "xpu"):
                backend = getattr(torch, self.device.type)
                many = self.processes == 1 and self.device.type != "mps"
                for device in range(backend.device_count()) if many else [self.device]:
                    undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            for module in self.model.modules():
                undo.callback(setattr, module, "training", module.training)
            yield
        self._clock = time.perf_counter() - elapsed

    def _fields(self) -> dict[str, float | str]:
        totals = self.totals
        counts = {
            "global_batch_size": _usual([shape[0] for shape in self._shapes]),
            "microbatch_size": _usual([shape[1] for shape in self._shapes]),
            "accumulation": _usual([shape[2] for shape in self._shapes]),
            "devices": self.processes * self.devices_per_process,
            "parameters": count_parameters(self.model),
            "examples": self._examples,
            "tokens": self._tokens,
            "max_steps": self.max_steps,
            "seed": self.seed,
        }
        fields: dict[str, Any] = {name: int(x) for name, x in counts.items() if x % 1 == 0}
        if "learning_rate" in totals:
            fields["learning_rate"] = totals["learning_rate"]
        if self._seconds:
            fields["seconds_per_step"] = statistics.median(self._seconds)
        if self.optimizers:
            fields["optimizer"] = "+".join(map(_name_of, self.optimizers))
        return fields

    def _write(self, line: str) -> None:
        # The file comes first, since a driver may end the run as soon as it reads the line.
        try:
            if "://" in self.folder:
                raise OSError("it is not a local folder")
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            with Path(self.folder, self._name).open("a") as file:
                file.write(line + "\n")
        except OSError as error:
            warn(f"cannot write to {self.folder}: {error}")
        # Rich's progress bar would fold the line, and tqdm's leaves its own unfinished.
        stream = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
        with contextlib.suppress(OSError):
            print(f"\n{line}\n", end="", file=stream, flush=True)


@functools.cache
def warn(message: str) -> None:
    logging.getLogger("cbs_jax").warning("BatchSizeCallback: %s", message)


def checked_every(every: int | None) -> int | None:
    if every is not None and (type(every) is not int or every < 1):
        raise ValueError(f"every is a whole number of updates, at least 1, and not {every!r}")
    return every


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def count_batch(batch: Any) -> tuple[float, Any]:
    """Its rows, and its tokens without padding."""
    ids: Any = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not torch.is_tensor(ids):
        lengths = set(_lengths(batch))
        return lengths.pop() if len(lengths) == 1 else math.nan, math.nan
    mask: Any = batch.get("attention_mask")
    is_padded = torch.is_tensor(mask) and mask.shape == ids.shape
    return len(ids), mask.count_nonzero() if is_padded else ids.numel()


def count_parameters(model: Any) -> int:
    """FSDP and ZeRO keep only shards, but know the whole sizes. A DTensor gives its whole size."""
    flat: set[Any] = {getattr(x, "_flat_param", None) for x in model.modules()} - {None}
    others = (x for x in model.parameters() if not getattr(x, "_fsdp_flattened", False))
    sizes = [getattr(x, "ds_numel", x.numel()) for x in others]
    return int(sum(sizes) + sum(sum(x._numels) for x in flat))


def _lengths(batch: Any) -> Iterator[int]:
    if torch.is_tensor(batch):
        yield from batch.shape[:1]
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _lengths(part)


def _usual(values: Sequence[float]) -> float:
    """The value that most of them have, if any."""
    counts = Counter(values)
    return next((x for x in counts if 2 * counts[x] > len(values)), math.nan)


def highest_rate(optimizers: Iterable[Any]) -> float:
    """A schedule notes in each group the rate that it scales, or the one that it climbs to."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    rates = (group.get(key) for group in groups for key in ("lr", "initial_lr", "max_lr"))
    return max((float(rate) for rate in rates if rate is not None), default=0)


def _name_of(optimizer: Any) -> str:
    """Accelerate, Lightning and DeepSpeed wrap an optimizer, and keep it as `optimizer`."""
    inner = getattr(optimizer, "optimizer", None)
    return type(optimizer).__name__ if inner is None or inner is optimizer else _name_of(inner)


def _has_finite_weights(model: Any) -> bool:
    trained = (x for x in model.parameters() if x.requires_grad)
    return all((x.to_local() if hasattr(x, "to_local") else x).isfinite().all() for x in trained)
