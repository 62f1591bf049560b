"""Peers (a) and (b): PyTorch as the paper's authors used it, and PyTorch tuned."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from experiments.benchmark.contest import B1, RATE, Batches, Workload, seconds_of
from experiments.benchmark.torch_models import make_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Larger batches keep the variant that won at this size, since trying each would take minutes.
LARGEST_TRIAL = 256 if DEVICE == "cpu" else 2**20
Step = Callable[[Any], Any]  # Indices of examples -> loss


class Eager:
    """A run at a time, with the data in tensors and each loss read for the epoch's mean."""

    layout = torch.contiguous_format
    fused: bool | None = None

    def __init__(self, workload: Workload) -> None:
        if workload.on_accelerator != (DEVICE == "cuda"):
            raise RuntimeError("PyTorch and JAX are on different devices; install both for CUDA")
        self.workload, self.batches = workload, Batches(len(workload.order))
        images = torch.from_numpy(workload.images).permute(0, 3, 1, 2)
        self.images = images.to(DEVICE).float().div_(255).contiguous(memory_format=self.layout)
        self.labels = torch.from_numpy(workload.labels).to(DEVICE).long()
        self.order = torch.from_numpy(workload.order).to(DEVICE).long()
        self.runs = [self.start(name) for name in workload.optimizers]
        self.steps = [self.steps_for(*run) for run in self.runs]

    def steps_for(self, model: Any, optimizer: Any) -> dict[int, Step]:
        step = functools.partial(self.step, model, optimizer)
        return dict.fromkeys(self.workload.batch_sizes, step)

    def start(self, optimizer: str) -> tuple[Any, Any]:
        workload = self.workload
        model = make_model(workload.model, workload.images.shape[1:], workload.weights)
        model = model.to(DEVICE, memory_format=self.layout)
        if optimizer == "adam":
            graphs = bool(self.fused) and DEVICE == "cuda"
            return model, torch.optim.Adam(
                model.parameters(), RATE, fused=self.fused, capturable=graphs
            )
        decay = B1 if optimizer == "momentum" else 0
        rate = RATE * (1 - decay)
        return model, torch.optim.SGD(model.parameters(), rate, momentum=decay, fused=self.fused)

    def step(self, model: Any, optimizer: Any, indices: Any) -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(self.images[indices]), self.labels[indices])
        loss.backward()
        optimizer.step()
        return loss.detach()

    def tally(self, total: Any, loss: Any) -> Any:
        return total + loss.item()

    def repeat(self, step: Step, size: int, count: int) -> float:
        total = 0.0
        for _ in range(count):
            total = self.tally(total, step(self.order[self.batches.next(size)]))
        return float(total)

    def first_losses(self, batch_size: int, steps: int) -> list[float]:
        """Through the very step that is timed, so its weights and moments are reset in place."""
        model, optimizer = self.runs[-1]
        model.load_state_dict(self.start(self.workload.optimizers[-1])[0].state_dict())
        for state in optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        batches = self.order.split(batch_size)[:steps]
        return [self.steps[-1][batch_size](indices).item() for indices in batches]

    def train(self, batch_sizes: Sequence[int], examples: int) -> None:
        for steps in self.steps:
            for size in batch_sizes:
                self.repeat(steps[size], size, examples // size)

    def device_peak(self) -> int | None:
        return int(torch.cuda.max_memory_allocated()) if DEVICE == "cuda" else None


class Tuned(Eager):
    """Channels-last and fused. Each size keeps `torch.compile` and CUDA graphs if they win."""

    layout = torch.channels_last
    fused = True

    def __init__(self, workload: Workload) -> None:
        torch.set_flush_denormal(True)
        torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
        torch.compiler.config.recompile_limit = 64
        torch.backends.cudnn.benchmark = True
        super().__init__(workload)

    def tally(self, total: Any, loss: Any) -> Any:
        return total + loss

    def steps_for(self, model: Any, optimizer: Any) -> dict[int, Step]:
        # By default only the batch axis becomes dynamic. A GPU has time to compile every size.
        compiled = torch.compile(model, dynamic=False if DEVICE == "cuda" else None)
        variants = {"eager": model, "compiled": compiled}
        chosen, tried = {}, list(variants)
        for size in self.workload.batch_sizes:
            plain = {
                name: functools.partial(self.step, variants[name], optimizer) for name in tried
            }
            steps: dict[str, Step] = {}
            for name, step in plain.items():
                try:
                    ready = self._graphed(step, size) if DEVICE == "cuda" else step
                    self.repeat(ready, size, 2 * (size <= LARGEST_TRIAL))
                    steps[name] = ready
                except RuntimeError as error:
                    print(f"PyTorch could not run {name} at b = {size}: {error}", file=sys.stderr)
            steps = steps or {"eager": functools.partial(self.step, model, optimizer)}
            best = self._fastest(steps, size)
            chosen[size], tried = steps[best], [best] if size >= LARGEST_TRIAL else list(steps)
            print(f"tuned PyTorch at b = {size}: {best}", file=sys.stderr)
        return chosen

    def _fastest(self, steps: dict[str, Step], size: int) -> str:
        if len(steps) == 1:
            return next(iter(steps))
        count = max(int(0.15 / seconds_of(self.repeat, steps["eager"], size, 1)), 1)
        trials = [
            (seconds_of(self.repeat, step, size, count), name)
            for _ in range(3)
            for name, step in steps.items()
        ]
        return min(trials)[1]

    def _graphed(self, step: Step, size: int) -> Step:
        """The whole step as one CUDA graph. Capturing needs a few steps on a side stream first."""
        indices, side, graph = (
            self.order[:size].clone(),
            torch.cuda.Stream(),
            torch.cuda.CUDAGraph(),
        )
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step(indices)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            loss = step(indices)

        def replay(batch: Any) -> Any:
            indices.copy_(batch)
            graph.replay()
            return loss

        return replay
