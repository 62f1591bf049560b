"""Under torchrun, this trains several runs, and each rank notes what it saw in each."""

import contextlib
import json
import math
import os
import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

from cbs_jax.integrations import lightning, meter, transformers
from tests.integrations import with_lightning, with_transformers

OUT, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
notes = {}


def spoil_second_rank(microbatch, loss):
    return loss * (math.nan if (RANK, microbatch) == (1, 5) else 1)


CASES = {
    "held-out": {},
    "training": {"given": {"eval_dataset": None}},
    "nan": {},
    "split": {"accelerator_config": {"split_batches": True}},
}
for case, settings in CASES.items():
    name = f"transformers/{case}"
    trainer = with_transformers.make(
        OUT / name, transformers.BatchSizeCallback(every=20), **settings
    )
    if case == "nan":
        trainer.model.spoil = spoil_second_rank
    trainer.train()
    notes[name] = {"seen": trainer.model.seen, "loss": with_transformers.loss_on(trainer.model)}

CASES = {
    "held-out": {},
    "training": {"given": {"val_dataloaders": None}},
    "nan": {"spoil": spoil_second_rank},
}
for case, settings in CASES.items():
    name = f"lightning/{case}"
    callback = lightning.BatchSizeCallback(every=20)
    _, model = with_lightning.fit(OUT / name, callback, devices=2, strategy="ddp", **settings)
    notes[name] = {"seen": model.seen, "loss": with_lightning.loss_on(model)}


RAMP = {0: 8, 24: 24}
trainer = with_transformers.make(OUT.parent / "ramp", transformers.BatchSizeCallback(ramp=RAMP))
with contextlib.redirect_stdout(sys.stderr):
    trainer.train()
    other, model = with_lightning.fit(
        OUT.parent / "ramp", lightning.BatchSizeCallback(ramp=RAMP), devices=2, strategy="ddp"
    )
notes["ramps"] = [trainer.state.global_step, len(trainer.model.seen)]
notes["ramps"] += [other.global_step, len(model.seen)]


class Unsplit(with_lightning.Model):
    def configure_model(self):
        """Each rank keeps the whole model, but is fed as if it had half."""


name = "lightning/tensor-parallel"
strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
callback = lightning.BatchSizeCallback(every=20)
_, model = with_lightning.fit(OUT / name, callback, kind=Unsplit, devices=2, strategy=strategy)
notes[name] = {"seen": model.seen}

for keeps_parameters in False, True:
    sharded = FullyShardedDataParallel(
        torch.nn.Linear(10, 7), device_id=torch.device("cpu"), use_orig_params=keeps_parameters
    )
    local = sum(x.numel() for x in sharded.parameters())
    notes[f"sharded/{keeps_parameters}"] = [local, meter.count_parameters(sharded)]

(OUT / f"{RANK}.json").write_text(json.dumps(notes))
torch.distributed.destroy_process_group()
