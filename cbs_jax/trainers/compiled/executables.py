"""Keeps a built-in model's compiled programs, so that a later study need not even trace them.

JAX's own cache finds a program by its trace, which is the only way to know a user's code. But a
built-in model with named optimizers is known from its description and this package's source.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
import platform
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from cbs_jax.engine.gradient import Width
from cbs_jax.errors import InputError
from cbs_jax.store.folder import write_atomically
from cbs_jax.trainers.compiled import caches
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.identity import is_named, versions
from cbs_jax.trainers.compiled.plan import ProgramShape
from cbs_jax.trainers.compiled.threads import cores


def file_for(design: Design, shape: ProgramShape) -> Path | None:
    """Where that program belongs, if its data is on the device; None if it has to be traced."""
    model = design.task.model
    is_known = model.name and not model.augment and all(map(is_named, design.optimizers))
    is_alone = jax.default_backend() == "cpu" and jax.device_count() == 1 and design.mesh is None
    if not (is_known and is_alone and design.options.cache and caches.is_wanted()):
        return None
    optimizers = [(spec.kind, spec.hyperparameters, fixed) for spec, *fixed in design.indices]
    task: Any = design.task
    described = [
        dataclasses.replace(task, model=model.name, optimizer_set=optimizers),
        shape._replace(widths=tuple(map(_as_compiled, shape.widths))),
        jax.tree.map(jax.typeof, design.data),
        sorted(jax.config.values.items()),
        os.environ.get("XLA_FLAGS"),
        _installation(),
    ]
    folder = caches.writable("executables")
    return folder and folder / hashlib.sha256(repr(described).encode()).hexdigest()


def load(file: Path) -> list[jax.stages.Compiled] | None:
    """None if the file is missing or damaged, which zlib's checksum shows."""
    try:
        parts = pickle.loads(zlib.decompress(file.read_bytes()))
        file.touch()
    except (OSError, zlib.error):
        return None
    return [serialize_executable.deserialize_and_load(*part) for part in parts]


def save(file: Path, executables: Sequence[jax.stages.Compiled]) -> None:
    """Also drops the files that were used longest ago, beyond `caches.PROGRAM_BYTES`."""
    content = pickle.dumps(list(map(serialize_executable.serialize, executables)))
    with contextlib.suppress(OSError, InputError):  # A study does not need its caches.
        write_atomically(file, zlib.compress(content, level=1))
        kept = 0
        for other in sorted(file.parent.iterdir(), key=os.path.getmtime, reverse=True):
            kept += other.stat().st_size
            if kept > caches.PROGRAM_BYTES:
                other.unlink()


def _as_compiled(width: Width) -> Width:
    """A padded batch counts its micro-batches as it runs, so their number is not compiled in."""
    is_counted = width.padded and width.pieces > 1
    return Width(2 * width.microbatch, True, 2) if is_counted else width


@functools.cache
def _installation() -> list[Any]:
    """Machine code suits one kind of processor, and a home folder may be shared by several."""
    package = Path(__file__).parents[2]
    sources = sorted(package.rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    instructions = np.show_config(mode="dicts").get("SIMD Extensions")
    return [source, versions(), platform.uname(), cores(), instructions]
