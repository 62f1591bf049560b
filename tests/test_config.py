"""What cannot be made from the declarations of the options is held to them here."""

import inspect

import msgspec
import pytest

import cbs_jax as cbs
from cbs_jax.api import ScanOptions
from cbs_jax.cli.flags import FLAGS, resolve
from cbs_jax.cli.train import default_folder
from cbs_jax.core.options import OPTIONS, STUDIES, Options
from cbs_jax.study.checking import make_options

REQUIRED = {"optimizers": "sgd", "batch_sizes": [4], "target": 0.1}


def named(function):
    parameters = inspect.signature(function).parameters
    return {
        name: x for name, x in parameters.items() if name not in ("problem", "options", "losses")
    }


@pytest.mark.parametrize("command", ["scan", "search", "estimate"])
def test_each_call_takes_its_options_with_their_defaults(command):
    own = named(getattr(cbs, command))
    passed_on = set() if command == "scan" else ScanOptions.__annotations__.keys()
    declared = OPTIONS.keys() - (STUDIES[command].lacks & STUDIES["scan"].lacks)
    assert own.keys() | passed_on == declared - {"ramps"}
    defaults = {name: x.default for name, x in own.items() if name not in REQUIRED}
    expected = make_options(9, **REQUIRED)
    assert make_options(9, **REQUIRED, **defaults) == expected


def test_search_and_estimate_show_the_types_that_scan_does():
    shown = {name: hint.__forward_arg__ for name, hint in ScanOptions.__annotations__.items()}
    assert shown.items() <= cbs.scan.__annotations__.items()
    assert [field.name for field in msgspec.structs.fields(Options)] == list(OPTIONS)


def test_every_flag_has_help():
    assert [name for name, option in FLAGS.items() if option.is_flag and not option.help] == []


@pytest.mark.parametrize(
    ("command", "flags", "name"),
    [
        ("scan", {}, "mnist5k-mlp-44136fa3"),
        ("scan", {"memory": "1GiB", "time_limit": "2h", "processes": "2"}, "mnist5k-mlp-44136fa3"),
        (
            "search",
            {"data": "cifar10", "hidden": "8,8", "hyper": ["b1=0.5"], "lr": "0.1", "budget": "9",
             "overhead": "0.3", "batch_sizes": "4..16", "seeds": "2", "schedule": "cosine"},
            "search-cifar10-mlp-547ab241",
        ),
    ],
)  # fmt: skip
def test_a_command_finds_the_folder_that_the_release_gave_it(command, flags, name):
    assert default_folder(command, resolve(None, flags)).name == name
