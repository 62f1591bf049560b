"""The built-in Flax models, by name."""

import re
from collections.abc import Sequence
from typing import Any

from cbs_jax.errors import InputError, check_choice, check_count, option, unknown_name
from cbs_jax.models.base import Classifier
from cbs_jax.models.plain import CNN, MLP
from cbs_jax.models.resnet import NORMS, ResNet, Stem
from cbs_jax.models.transformer import HEAD_SIZE, Transformer

MODELS = ("mlp", "cnn", "resnet20", "resnet20-paper", "resnet18", "transformer")
# That of the deepest network of He et al. Tracing takes time in proportion.
MAX_DEPTH = 1202
_RESNETS: dict[str, dict[str, Any]] = {
    "resnet20-paper": {"stem": Stem(32, kernel=3, stride=2, padding=3, pool=True)},
    "resnet18": {
        "stem": Stem(64, kernel=7, stride=2, padding=3, pool=True),
        "widths": (64, 128, 256, 512),
        "blocks": 2,
    },
}


def make_model(
    name: str,
    *,
    num_classes: int | None = None,
    hidden: Sequence[int] | None = None,
    norm: str | None = None,
    ghost_size: int | None = None,
    width: int | None = None,
    depth: int | None = None,
) -> Classifier:
    """A built-in Linen module, for `Problem.from_flax`. Those for images scale uint8 to [0, 1].

    Args:
      name: `mlp`, `cnn`, `resnet20` or another depth 6n+2, `resnet20-paper`, `resnet18` or
        `transformer`.
      num_classes: the number of logits: by default 10, or for a transformer 256, one a byte.
      hidden: the widths of the dense layers of `mlp` and `cnn`; one layer of 64 by default.
      norm: a ResNet's normalisation: `batch` (the default), `ghost` or `group`.
      ghost_size: the examples that ghost BatchNorm normalises together; 32 by default.
      width: a transformer's, up to 32 or a multiple of that; 64 by default.
      depth: a transformer's blocks; 2 by default.

    Returns:
      The module, called as `model(x, train, mask)`.

    Examples:
      >>> cbs.make_model("mlp", hidden=[32, 16]).hidden
      (32, 16)
    """
    if ghost_size is not None and (norm != "ghost" or ghost_size < 2):
        raise InputError(
            f"{option('ghost_size')} needs {option('norm')} 'ghost', and must be at least 2"
        )
    if name == "transformer":
        if (hidden, norm) != (None, None):
            raise InputError(
                f"a transformer has a width and a depth; leave {option('hidden')} and "
                f"{option('norm')} out"
            )
        width = check_count(option("width"), 64 if width is None else width)
        if width > HEAD_SIZE and width % HEAD_SIZE:
            raise InputError(f"a width above {HEAD_SIZE} must be a multiple of it, not {width}")
        depth = check_count(option("depth"), 2 if depth is None else depth, MAX_DEPTH)
        return Transformer(256 if num_classes is None else num_classes, width, depth)

    if (width, depth) != (None, None):
        raise InputError(
            f"{option('width')} and {option('depth')} belong to the model transformer; leave "
            "them out"
        )
    num_classes = 10 if num_classes is None else num_classes
    if name in ("mlp", "cnn"):
        if norm is not None:
            raise InputError(
                f"{name} has no normalisation; leave {option('norm')} out, or choose a ResNet"
            )
        widths = (64,) if hidden is None else tuple(hidden)
        if len(widths) > MAX_DEPTH:
            raise InputError(f"a model can have at most {MAX_DEPTH} layers, not {len(widths)}")
        if any(width < 1 for width in widths):
            raise InputError(f"{option('hidden')} widths must be at least 1, not {list(widths)}")
        return MLP(num_classes, widths) if name == "mlp" else CNN(num_classes, hidden=widths)

    shape = _RESNETS.get(name) or {"blocks": _blocks_per_stage(name)}
    if hidden is not None:
        raise InputError(f"{name} has no hidden dense layers; leave {option('hidden')} out")
    check_choice("norm", norm or "batch", NORMS)
    return ResNet(num_classes, norm=norm or "batch", ghost_size=ghost_size or 32, **shape)


def _blocks_per_stage(name: str) -> int:
    match = re.fullmatch(r"resnet(\d{1,100})", name)
    if not match:
        raise unknown_name("model", name, MODELS)
    if int(match[1]) > MAX_DEPTH:
        raise InputError(f"a model can have at most {MAX_DEPTH} layers, not {match[1]}")
    blocks, rest = divmod(int(match[1]) - 2, 6)
    if rest or blocks < 1:
        raise InputError(f"there is no {name}; the depth must be 18, or 6n+2 (8, 14, 20, 26, …)")
    return blocks
