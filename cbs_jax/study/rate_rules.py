"""The rule for the learning rate, where a study is given none. Nothing here needs JAX."""

from collections.abc import Callable
from typing import Any

from cbs_jax.store.folder import Folder

# These exist to make a decision, which a rate that is held would make for them.
_TUNING = "search", "ramp"


def rule_of_folder(out: Any) -> dict[str, Any]:
    """The options that say which rule a folder began with; none if it has measured nothing."""
    if out is None:
        return {}
    folder = Folder(out)
    settings = folder.read_settings()
    if settings is None or folder.has_only_failures(settings):
        return {}
    options = settings["options"]
    return {"lr_scaling": options.get("lr_scaling", "none"), "lr_batch": options.get("lr_batch")}


def with_rate_rule(
    name: str, given: dict[str, Any], kept: dict[str, Any], can_tune: Callable[[], bool]
) -> dict[str, Any]:
    """The options of the call `name`, with the rule that its folder has `kept` or the usual."""
    if given.get("lr_scaling") is not None:
        return given
    if kept:
        return given | {key: x for key, x in kept.items() if given.get(key) is None}
    return given | {"lr_scaling": "tuned"} if name in _TUNING and can_tune() else given
