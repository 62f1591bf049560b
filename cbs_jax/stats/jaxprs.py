"""Looks inside the computations that JAX traces."""

import re
from collections.abc import Iterator
from typing import Any

from jax.extend import core

_SET = re.compile(r"(?<=frozenset\(\{)[^{}]*")


def jaxpr_text(traced: Any) -> str:
    """The text of a jaxpr, the same in every process."""
    # JAX colours the text on a terminal, and prints the addresses and places of functions.
    text = re.sub(r"\x1b\[[\d;]*m| at 0x[0-9a-f]+| at \S+:\d+", "", str(traced))
    # Python orders a set of strings differently in each process.
    return _SET.sub(lambda members: ", ".join(sorted(members[0].split(", "))), text)


def inner_jaxprs(eqn: Any) -> list[Any]:
    """The jaxprs that one equation calls, such as a loop's body."""
    values = (
        x for value in eqn.params.values() for x in (value if type(value) is tuple else [value])
    )
    return [value for value in values if isinstance(value, core.ClosedJaxpr | core.Jaxpr)]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of `jaxpr`, and of the jaxprs inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)
