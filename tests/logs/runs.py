"""Runs for the tests of logs. The one at batch size b has the loss CROSSINGS[b] / step."""

import json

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
