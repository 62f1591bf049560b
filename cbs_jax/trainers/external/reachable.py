"""Digests of all that a Python function can reach: its code, its constants and its arguments.

The walk goes where pickling the function by value would. It follows the user's own code into the
globals that it names, and takes a library's functions and classes by their names.
"""

import collections
import contextlib
import dis
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cbs_jax import redaction
from cbs_jax.trainers.external.hook.sitecustomize import is_own

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range])
# The parts of a container that is longer than this share its digest.
_LONGEST = 200
# After this many digests, all further parts share their container's.
_MOST_DIGESTS = 5000
# A larger array is recognised by evenly spaced rows.
_ARRAY_BYTES = 2**30
_LONGEST_TEXT = 4096
_ANY_GLOBAL = {"globals", "eval", "exec"}
_IMPORTING = {"import_module", "__import__"}
_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_BOOKKEEPING = {"_abc_impl", "__dict__", "__weakref__", "__doc__", "__firstlineno__", "__module__"}
_BOOKKEEPING |= {"__builtins__", "__spec__", "__loader__", "__cached__", "__file__", "__path__"}
_BOOKKEEPING |= {"__slotnames__", "__warningregistry__", "__annotations__", "__flags_by_module_id"}
Parts = Iterator[tuple[str, Any]]


class Reach(NamedTuple):
    """What was found.

    Attributes:
        digests: By the name under which each value is reached, such as `train.config['lr']`. A
            number stands for itself.
        texts: The strings, which may name files and variables.
        module_files: If the code imports as it runs, those of the user's other loaded modules.
    """

    digests: dict[str, str]
    texts: set[str]
    module_files: set[str]


def reach_of(root: Any, name: str) -> Reach:
    """Walks from `root`, whose parts get names that begin with `name`."""
    walk = _Walk()
    hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
    numbers: dict[str, str] = {}
    waiting = collections.deque([(name, root, True)])
    while waiting:
        name, value, has_own_digest = waiting.popleft()
        if type(value) in _ATOMS:
            if type(value) in (int, float) and has_own_digest and name not in hashes:
                numbers[name] = repr(value)
            hashes[name].update(walk.atom(name, value))
            continue
        summary, parts = walk.open(value)
        hashes[name].update(summary)
        apart = has_own_digest and len(parts) <= _LONGEST and len(hashes) < _MOST_DIGESTS
        waiting += ((name + label if apart else name, part, apart) for label, part in parts)
        waiting += ((label, part, True) for label, part in walk.new_globals())
    digests = {name: hashed.hexdigest()[:12] for name, hashed in hashes.items()}
    return Reach(digests | numbers, walk.texts, walk.module_files())


class _Walk:
    def __init__(self) -> None:
        self.texts: set[str] = set()
        self.imports = False
        self._named: set[str] = set()
        self._scopes = {"__main__", "__mp_main__"}
        self._globals: list[tuple[str, Any]] = []
        # By ID. It keeps each value alive, so that no ID is used twice.
        self._opened: dict[int, tuple[bytes, Any]] = {}

    def atom(self, name: str, value: Any) -> bytes:
        if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
            label = name.rstrip("']").rpartition("'")[2].rpartition(".")[2]
            value = redaction.hide(value, redaction.credentials_of({label: value}))
            self.texts.add(value)
        return f"{value!r},".encode(errors="replace")

    def module_files(self) -> set[str]:
        modules = [x for name, x in sys.modules.copy().items() if name not in self._scopes]
        files = (getattr(x, "__dict__", {}).get("__file__") for x in modules if self.imports)
        return {file for file in files if isinstance(file, str) and is_own(file)}

    def new_globals(self) -> list[tuple[str, Any]]:
        """The globals that have been met since the last call."""
        found = self._globals
        self._globals = []
        return found

    def open(self, value: Any) -> tuple[bytes, list[tuple[str, Any]]]:
        """What `value` is apart from its parts, and those with their labels, the first time."""
        if id(value) in self._opened:
            return self._opened[id(value)][0], []
        summary = type(value).__qualname__.encode()
        parts = []
        # A lock or an open file has nothing to tell, and a user's own hooks may raise anything.
        with contextlib.suppress(Exception):
            summary += self._content(value)
            parts = [] if _is_array(value) else list(self._parts(value))
        summary += repr([label for label, _ in parts]).encode(errors="replace")
        self._opened[id(value)] = summary, value
        return summary, parts

    def _content(self, value: Any) -> bytes:
        if isinstance(value, types.CodeType):
            return value.co_code + repr(value.co_names).encode()
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__qualname__.encode()
        if isinstance(value, types.ModuleType):
            return value.__name__.encode()
        return _array_digest(value) if _is_array(value) else b""

    def _parts(self, value: Any) -> Parts:
        kind = type(value)
        if isinstance(value, types.FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, types.CodeType):
            yield from (("", constant) for constant in value.co_consts)
        elif isinstance(value, types.ModuleType):
            if _is_own_module(value):
                self._meet(vars(value), set(vars(value)))
        elif isinstance(value, type):
            if _is_own_module(sys.modules.get(value.__module__)):
                yield from _attributes(vars(value))
                yield ".__bases__", value.__bases__
        elif isinstance(value, functools.partial):
            yield from (("", value.func), (".args", value.args), *_attributes(value.keywords))
        elif isinstance(value, property):
            yield "", value.fget
        elif kind in (dict, types.MappingProxyType) or isinstance(value, collections.OrderedDict):
            yield from _items(value)
        elif kind in (list, tuple, set, frozenset):
            items = sorted(value, key=repr) if kind in (set, frozenset) else value
            if len(items) > _LONGEST and _ATOMS.issuperset(map(type, items)):
                yield "", repr(items).encode(errors="replace")
            else:
                yield from ((f"[{index}]", item) for index, item in enumerate(items))
        elif isinstance(value, classmethod | staticmethod):
            yield "", value.__func__
        elif callable(value) and hasattr(value, "__wrapped__"):
            yield "", value.__wrapped__
        elif value is not os.environ:
            yield ".__class__", kind
            yield from _pickled_parts(value)

    def _of_function(self, function: types.FunctionType) -> Parts:
        """A library's function may still hold the user's values, as `optax.adam(0.1)` does."""
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                yield f".{name}", cell.cell_contents
        if "__file__" in scope and not is_own(scope["__file__"]):
            return
        self._scopes.add(function.__module__)
        yield ".__code__", code
        yield ".__defaults__", (function.__defaults__, function.__kwdefaults__)
        yield from _attributes(vars(function))
        instructions = [x for each in nested_code(code) for x in dis.get_instructions(each)]
        names = {x.argval for x in instructions if x.opcode in dis.hasname}
        self.imports |= bool(names & _IMPORTING)
        imported = {x.argval for x in instructions if x.opname == "IMPORT_NAME"}
        self.imports |= bool(imported)
        self._meet({x: sys.modules[x] for x in imported & sys.modules.keys()}, imported)
        if names & _ARGUMENTS:
            self._meet({"__name__": "sys", "argv": sys.argv[1:]}, {"argv"})
        loaded = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        self._meet(scope, set(scope) if loaded & _ANY_GLOBAL else loaded)

    def _meet(self, scope: dict[str, Any], names: set[str]) -> None:
        for name in sorted((names & scope.keys()) - _BOOKKEEPING):
            label = f"{scope.get('__name__', '__main__')}.{name}".removeprefix("__main__.")
            if label not in self._named:
                self._named.add(label)
                self._globals.append((label, scope[name]))


def _is_own_module(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return is_own(file) if file else getattr(module, "__name__", "__main__") == "__main__"


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _attributes(values: Any) -> Parts:
    return ((f".{name}", x) for name, x in values.items() if name not in _BOOKKEEPING)


def _items(mapping: Any) -> Parts:
    for index, (key, value) in enumerate(mapping.items()):
        if type(key) in _ATOMS:
            yield f"[{key!r}]", value
        else:
            yield f"[{index}]", (key, value)


def _pickled_parts(value: Any) -> Parts:
    """What the object says that it is made of. Its attributes have their own names."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        reduced = None, (), vars(value)
    if isinstance(reduced, str):  # The name of a constant, such as torch.bfloat16.
        yield "", reduced
        return
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    yield ".args", arguments
    yield from _attributes(state) if isinstance(state, dict) else [(".state", state)]
    yield from ((f"[{index}]", item) for index, item in enumerate(items or ()))
    yield from _items(dict(pairs or ()))


def _is_array(value: Any) -> bool:
    """Of numbers, and from any framework. A random key or a table is taken as any object is."""
    if not hasattr(type(value), "__array__"):
        return False
    dtype = str(getattr(value, "dtype", "object"))
    return any(kind in dtype for kind in ("float", "int", "bool", "complex"))


def _array_digest(value: Any) -> bytes:
    if hasattr(value, "detach"):  # PyTorch's may be on a GPU, or of a type that NumPy lacks.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.atleast_1d(value)
    rows = np.ascontiguousarray(array[:: array.nbytes // _ARRAY_BYTES + 1])
    return (
        repr(array.shape).encode() + hashlib.sha256(rows.reshape(-1).view(np.uint8).data).digest()
    )
