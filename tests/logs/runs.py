"""Runs for the tests of logs. The one at batch size b has the loss CROSSINGS[b] / step."""

import json
import math

from cbs_jax.logs.reading import read_logs

CROSSINGS = {16: 200, 32: 120, 64: 65, 128: 42}
# An epoch has 25, 13, 7 and 4 batches of those sizes, and the crossings come to whole epochs.
EXAMPLES = 400
BY_EPOCH = {16: 200, 32: 130, 64: 70, 128: 44}


def curve(size, every=1):
    """Pairs of a step and its loss."""
    return [(step, CROSSINGS[size] / step) for step in range(every, 1201, every)]


def epochs(size):
    """The loss at the end of each epoch."""
    return [loss for _, loss in curve(size, -(-EXAMPLES // size))[:20]]


def write(file, *lines):
    """A line for each, where a dict is JSON and a tuple a row of CSV."""
    forms = {dict: json.dumps, tuple: lambda row: ",".join(map(str, row))}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{forms.get(type(line), str)(line)}\n" for line in lines))
    return file


def crossings(source, target=1, **options):
    runs = read_logs(source, target=target, **options).runs
    assert len({run.batch_size for run in runs}) == len(runs)
    return {run.batch_size: run.steps for run in runs if run.reached}


def labelled(logs):
    """Each run with the labels of its sweep."""
    return [(sweep.labels, run) for sweep in logs.sweeps for run in sweep.runs]


def notes(source, target=1, **options):
    return " ".join(read_logs(source, target=target, **options).notes)


# A second family, for the tools' own layouts. Its loss is 2 after these steps, at any size.
STEPS = {32: 1700, 64: 900, 128: 500, 512: 200}
EPOCH = 12800


def loss_at(size, step):
    return 2 * ((100 + 51200 / size) / step) ** 0.25


def lightning(folder, size, *settings, epochs=range(10), divisor=1, validates=False):
    """A version of its CSVLogger, which counts steps from 0."""
    each, rows = EPOCH // size, []
    for step in range(epochs[0] * each + 5, (epochs[-1] + 1) * each + 1, 5):
        place = (step - 1) // each, step - 1
        rows.append((*place, loss_at(size, step) / divisor, ""))
        rows += [(*place, "", loss_at(size, step))] * (validates and step % each == 0)
    write(folder / "metrics.csv", "epoch,step,train_loss,val_loss", *rows)
    write(folder / "hparams.yaml", *settings)


def trainer_state(folder, size, *, recorded=None, epochs=5, summary=True, losses=None, **state):
    """Trainer's, with an entry each 20 steps. `losses` gives an entry's fields from its step."""
    examples = state.pop("examples", EPOCH)
    each = math.ceil(examples / size)
    last = math.ceil(epochs * each)
    losses = losses or (lambda step: {"loss": loss_at(size, step)} if step % 20 == 0 else {})
    history = [
        {"epoch": step / each, "step": step} | losses(step)
        for step in range(1, last + 1)
        if losses(step)
    ]
    rates = {
        "train_samples_per_second": round(epochs * examples / 70, 3),
        "train_steps_per_second": round(last / 70, 3),
    }
    history += [{"epoch": epochs, "step": last, "train_loss": 0.1} | rates] * summary
    own = {"global_step": last, "max_steps": last, "train_batch_size": recorded or size}
    write(folder / "trainer_state.json", own | {"log_history": history} | state)
