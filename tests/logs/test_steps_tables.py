"""Tables of batch size and steps, as people save them."""

import collections
import json
import shutil

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs import files
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import labelled

SIZES, STEPS = [256, 512, 1024, 2048], [None, 13282, 7000, 840]
EXPECTED = list(zip(SIZES, STEPS, strict=True))
CLEAN = "batch_size,steps\n256,\n512,13282\n1024,7000\n2048,840\n"
RECORDS = [{"batch_size": size, "steps": steps} for size, steps in EXPECTED]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "runs.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_logs(path, **options)

    return read


def pairs(logs):
    return [(run.batch_size, run.steps or None) for run in logs.runs]


SAVED = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "windows-1252": f"Größe\n{CLEAN}".encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace("256,", "256,-").replace(",", "    "),
    "markdown": "|bs|K|\n|---|--:|\n|256|–|\n|512|13282|\n|1024|7000|\n|2048|840|\n",
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": f"Steps, by batch size\nRun on 3 May, 2026\n\n{CLEAN}",
    "empty rows": CLEAN.replace("\n", "\n\n,\n"),
    "comment": CLEAN.replace("512", "# rerun, twice, on Monday\n512"),
    "header again": CLEAN.replace("1024", "batch_size,steps\n1024"),
    "total": CLEAN + "Total,21122\n",
    "fenced": f"```csv\n{CLEAN}```\n",
    "nan": CLEAN.replace("256,", "256,NaN"),
    "names": CLEAN.replace("batch_size,steps", " Batch Size , Iterations"),
    "thousands": 'bs,K\n256,\n512,"13,282"\n"1,024","7,000"\n"2,048",840\n',
    "thousands points": "bs;K\n256;\n512;13.282\n1.024;7.000\n2.048;840\n",
    "thousands spaces": "bs;K\n256;\n512;13\u202f282\n1 024;7\xa0000\n2'048;840\n",
    "decimal commas": "bs;K\n256;\n512;13.282,0\n1024;7000,00\n2048;8,4E2\n",
    "floats": "bs,K\n256.000,\n512.000,1.3282e4\n1024.000,7000.0\n2048.000,840.000\n",
    "global batch": "bs,global_batch_size,K\n1,256,\n2,512,13282\n4,1024,7000\n8,2048,840\n",
    "on its side": "b,256,512,1024,2048\nsteps,,13282,7000,840\n",
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "commented json": "# runs\n" + "\n".join(map(json.dumps, RECORDS)),
    "nested json": json.dumps([{"config": {"bs": b}, "steps": k} for b, k in EXPECTED], indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_reads_as_the_clean_one(read, name):
    logs = read(SAVED[name])
    assert pairs(logs) == EXPECTED
    assert [run.reached for run in logs.runs] == [False, True, True, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("batch_size,steps\n", "no rows"),
        ("256,900\n512,500\n", "no header"),
        ("size,steps\n256,900\n", "--batch-column"),
        ("bs,epochs\n256,9\n", "--examples-per-epoch"),
        ("bs,steps,iterations\n256,9,90\n", "could each be the steps"),
        ("bs,steps,steps\n256,9,90\n", "several columns"),
        ("bs,steps\n256,13,282\n", "line 2: 3 cells"),
        ("bs,steps\n256,13.282\n", "line 2: '13.282'.*--decimal"),
        ("bs,steps\n256,900\n512,46k\n", "line 3: .*'46k'"),
        ("bs,steps\n2¹⁰,900\n", "not a number"),
        ("bs,steps\n256,900\nsee above,900\n", "line 3: .*'see above'"),
        ("batch,steps\n" + "".join(f"{b},9\n" for b in range(1, 99)), "counts up"),
        ("bs,steps\n256,900\n,800\n", "line 3.*give every row a size"),
        ("bs,steps\n0.5,900\n", "whole number"),
        ("bs,steps\n256,-1\n", "leave it empty"),
        ("bs,steps,status\n256,9,paused\n", "'paused'"),
        ("Optimizer,bs,steps\nsgd,8,90\n,16,50\n", "line 3.*its label"),
        ('bs,steps,note\n8,90,"a\n16,50,b\n32,30,c\n', "never closed"),
        ("per_device_train_batch_size,steps\n8,90\n", "--devices"),
        ("bs,step,loss\n8,1,2.0\n8,2,1.0\n", "--target"),
        ("bs,step,ppl\n" + "".join(f"8,{k},1\n" for k in range(1, 20)), "--target"),
        ('{"bs": 8, "steps": 9}\n{"bs": 16,\n', "line 2: bad JSON"),
        (b"PK\x03\x04", "spreadsheet"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_doubtful_file_is_refused_in_one_line(read, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("mark", "steps"), [(".", 13.282), (",", 13282)])
def test_the_user_settles_the_decimal_mark(read, mark, steps):
    assert pairs(read("bs,steps\n256,13.282\n", decimal=mark)) == [(256, steps)]


@pytest.mark.parametrize("devices", [4, "gpus"])
def test_units_are_converted_and_stated(read, devices):
    options = {"batch_column": "size", "steps_column": "ticks", "updates_per_step": 10}
    logs = read("size,gpus,ticks\n8,4,90\n", devices=devices, **options)
    assert pairs(logs) == [(32, 900)]
    assert "per device" in " ".join(logs.notes)
    assert "10 updates" in " ".join(logs.notes)


def test_a_bound_is_a_censored_run(read):
    (run,) = read("bs,steps\n8,>5000\n").runs
    assert (run.steps, run.reached) == (5000, False)


def test_a_crashed_run_has_not_reached_the_target(read):
    runs = read("Name,State,bs,_step\na,finished,8,90\nb,crashed,16,20\n").runs
    assert [run.reached for run in runs] == [True, False]


def test_groups_are_the_usual_columns_or_those_named(read):
    text = "optimizer,model,width,bs,steps\nsgd,cnn,2,8,90\n"
    assert read(text).sweeps[0].labels == {"optimizer": "sgd", "model": "cnn"}
    assert "Ignored 'width'" in read(text).notes[1]
    assert read(text, by="width").sweeps[0].labels == {"width": "2"}


def test_several_columns_are_seeds_or_groups(read):
    seeds = labelled(read("bs,seed 1,seed 2\n8,90,95\n"))
    assert [(run.steps, labels) for labels, run in seeds] == [(90, {}), (95, {})]
    groups = labelled(read("bs,SGD,Adam\n8,90,50\n"))
    assert [(run.steps, labels["name"]) for labels, run in groups] == [(90, "SGD"), (50, "Adam")]


def test_a_scan_s_table_keeps_statuses_and_hyperparameters_apart(read):
    logs = read(
        "run_id,optimizer,learning_rate,hyperparameters,batch_size,seed,stopping_rule,status,"
        "steps,sfo,final_loss,train_accuracy,seconds\n"
        'a,adam,0.001,"{""b1"": 0.9, ""b2"": 0.99}",8,0,full,reached,90,720,0.1,0.9,1.5\n'
        'b,adam,0.001,"{""b1"": 0.5, ""b2"": 0.99}",8,0,full,exhausted,99,792,0.3,0.8,1.6\n'
        "c,mine,,{},8,0,full,diverged,3,24,,,0.1\n"
        "d,mine,,{},8,1,full,stopped,40,320,1,0.5,0.7\n"
        "e,mine,,{},8,2,full,running,0,0,,,0\n",
        target=0.1,
    )
    assert [(x, r.learning_rate, r.steps, r.reached, r.diverged) for x, r in labelled(logs)] == [
        ({"optimizer": "adam", "b1": "0.9"}, 0.001, 90, True, False),
        ({"optimizer": "adam", "b1": "0.5"}, 0.001, 99, False, False),
        ({"optimizer": "mine"}, None, 3, False, True),
        ({"optimizer": "mine"}, None, 40, False, False),
        ({"optimizer": "mine"}, None, 0, False, False),
    ]
    assert logs.runs[0].seconds == 1.5


@pytest.mark.parametrize(
    "source",
    [
        (SIZES, STEPS),
        (np.array(SIZES), np.array(STEPS, dtype=float)),
        np.array(EXPECTED, dtype=float),
        EXPECTED,
        (SIZES, [[steps] for steps in STEPS]),
        dict(EXPECTED),
        {"Batch Size": SIZES, "K": STEPS, "optimizer": "adam"},
        RECORDS,
        [collections.namedtuple("Row", "bs steps")(*pair) for pair in EXPECTED],
    ],
)
def test_python_values(source):
    assert pairs(read_logs(source)) == EXPECTED


def test_data_frames():
    frame = pytest.importorskip("pandas").DataFrame(RECORDS)
    for source in (frame, frame.convert_dtypes(), frame.set_index("batch_size"), frame.to_dict()):
        assert pairs(read_logs(source)) == EXPECTED


@pytest.mark.parametrize("source", [None, 3, [], [1, 2], ([1, 2, 3], [1]), "no such file.csv"])
def test_what_is_no_table_is_refused(source):
    with pytest.raises(InputError):
        cbs.fit(source)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "large.csv"
    with path.open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 200 MB"):
        read_logs(path)


@pytest.mark.parametrize("goal", [{"target": 1, "max_steps": 10**4}, {"fixed_examples": 4096}])
@pytest.mark.parametrize("is_told", [False, True])
def test_a_copy_of_a_study_s_table_has_global_sizes_and_one_model(tmp_path, no_page, goal, is_told):
    def train(trial):
        size = trial.batch_size
        if size >= 64 and trial.seed:
            yield 1, np.nan  # Before it says anything else.
        fields = {"devices": 1 + trial.seed, "microbatch_size": 1, "parameters": 99}
        for step in np.unique(np.geomspace(1, trial.max_steps, 200).astype(int)):
            loss = (20 + 320 / size + trial.seed) / step + 0.1 / size
            counts = {"examples": step * size, "tokens": 8 * step * size}
            yield {"step": step, "loss": loss} | (fields | counts if is_told else {})

    sizes = [2, 4, 8, 16, 32, 64, 128]
    study = cbs.scan(train, batch_sizes=sizes, seeds=2, out=tmp_path / "out", **goal)
    copy = cbs.fit(shutil.copy(tmp_path / "out/runs.csv", tmp_path / "copy.csv"))
    (whole,), (copied,) = study.groups, copy.groups
    assert [(x.batch_size, x.runs) for x in copied.points] == [(size, 2) for size in sizes]
    assert copied.use == whole.use
