"""The usual names of columns."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

_TRAINING, _HELD_OUT = "train(ing)?", "(val|valid|validation|eval|test)"
_SPLITS = "val|valid|validation|dev|heldout", "eval|evaluation", "test"
_HELD_OUT_LOSSES = (
    *(rf"({x})(epoch)?loss(epoch)?|loss({x})" for x in _SPLITS),
    # Of one set or one term, as in eval_wiki_loss. Not value_loss, nor a run's val_bs32_loss.
    rf"(?!value|.*(bs|batch|size)\d){_HELD_OUT}\w*loss(epoch)?(dataloaderidx\d+)?",
)
# For each role, patterns for a `simplified` name, the most telling first.
ROLES = {
    "batch size": (
        r"(global|effective|total)(train)?(batch(size)?|bsz?)|gbs",
        r"(train|mini)?batchsizes?(b|samples|examples)?|bs|bsz|bsize",
        r"per(device|gpu|replica)(train)?batch(size)?|(micro|local|device)batch(size)?"
        r"|batchsizeper(device|gpu|replica)",
        r"b|batch",
    ),
    "devices": (
        r"worldsize|(dp|dataparallel)size",
        r"(n|num|numberof)?(gpus|devices|processes|replicas|chips|tpus)|(n|num)gpu|(gpu|device)count"
        r"|(n|num)?(gpus?|devices|procs?)pernode",
    ),
    "nodes": (r"(n|num)?nodes",),
    "accumulation": (
        r"(n|num)?(grad(ient)?)?accum(ulat(e|ion))?(grad)?(steps?|batches|iters?)?|gas?"
        r"|gradacc(steps)?|acc(steps|iters?)|updatefreq|(n|num)microbatches",
    ),
    "steps": (
        r"(steps|iter(ation)?s|updates|epochs|samples|examples|tokens)to(target|result|conver\w+)",
        r"globalsteps?|(train|training|optimizer)steps?",
        r"(n|num|numberof)?(steps?k?|iterations?|iters?|iternum|updates?)",
        r"k",
    ),
    "data so far": (r"(n|num|consumed)?(input)?(examples|samples|tokens)(seen|count|processed)?",),
    "examples so far": (r"(n|num|consumed|total)?(examples|samples)(seen|count|processed)?",),
    "epoch": (r"epoch(num)?",),
    "examples a second": (r"trainsamplespersecond",),
    "steps a second": (r"trainstepspersecond",),
    "epochs": (r"epoch(num)?", r"(n|num|max)?(train)?epochs"),
    "most steps": (r"(max|total)(train)?(steps|iters|iterations)",),
    "loss": (
        rf"(reduced)?{_TRAINING}(epoch)?loss(epoch)?|losstrain",
        r"(epoch)?loss(epoch)?",
        rf"({_TRAINING})?lossstep",
        r"lmloss",
        *_HELD_OUT_LOSSES,
        r"value",
    ),
    "held-out loss": _HELD_OUT_LOSSES,
    "final loss": (
        rf"final(smooth(ed)?)?{_HELD_OUT}loss",
        rf"final(smooth(ed)?)?({_TRAINING})?loss",
    ),
    "budget": (r"fixedexamples", rf"(fixed|total|{_TRAINING}|num|n)?(tokens|examples)"),
    "tokens an example": (r"tokensperexample", r"seq(uence)?len(gth)?|context(length)?"),
    "parameters": (r"(n|num|total|model)?(parameters|params)(count)?|param(eter)?count",),
    "target": (r"target(loss)?",),
    "benchmark": (r"benchmark",),
    "run": (r"run(name)?|name|displayname|experiment|tagsmlflowrunname", r"run(uu)?id"),
    "learning rate": (r"(peak|max|base)?(learningrate|lr)",),
    "time": (
        r"seconds|secs?|(elapsed|train|training|run|total)?time(s|sec|seconds|totals)?"
        r"|elapsed|duration",
        r"wall(clock)?(time)?(s|sec|seconds)?|timestamp",
    ),
    "step time": (
        r"(seconds?|secs?|s|time)(per|a)?(step|update|iter(ation)?|it)(s|secs?|seconds)?"
        r"|(step|update|iter(ation)?)(time(in)?(s|secs?|seconds)?|secs?|seconds)",
    ),
    "sync time": (r"(seconds?|secs?|time)(in)?sync|sync(time(s|secs?|seconds)?|secs?|seconds)",),
    "seed": (r"(random)?seed|trial|rep(eat|etition|licate)?",),
    "status": (r"status", r"reached(target)?|converged", r"state"),
    "metric": (r"tag|metric|key",),
    "optimizer": (r"optimi[sz]er(name)?|optim|opt",),
    "model": (r"model(name)?|arch(itecture)?",),
    "dataset": (r"dataset(name)?",),
    "tuned setting": (r"(sgd)?momentum|weightdecay|wd|(adam)?(beta[12]|eps(ilon)?)|dropout",),
    "hyperparameters": (r"hyperparameters",),
    "stopping_rule": (r"stoppingrule",),
}
PER_DEVICE_RANK, PARTIAL_LOSS_RANK = 2, len(_SPLITS)
GROUP_ROLES = "optimizer", "model", "dataset"
# Trackers file their columns under these. The first are settings, and may be nested.
SETTING = re.compile(r"^(config|params?|hparams|args)[./]")
_SECTION = re.compile(
    r"^((config|params?|hparams|args|summary|metrics|trainer|train|training)[./])+"
)
_NESTED = "batch size", "learning rate", "seed", "devices", "nodes", "accumulation"
_START = r"(?<![a-z])"
# Not bs1k, bs2^10 or bs1,024, whose first digits are not the size.
_WHOLE = r"(?![\dkm^]|[.,]\d)"
# How the name of a run may spell its settings.
IN_A_NAME = {
    "batch size": rf"{_START}(?:batch[-_ ]?size|batch|g?bsz?|b)[-_=: ]*(\d+){_WHOLE}|^(\d+)$",
    "learning rate": rf"{_START}(?:lr|learning[-_ ]?rate)[-_=: ]*(\d*\.?\d+(?:e-?\d+)?)",
    "seed": rf"{_START}(?:seed|s|trial|rep)[-_=: ]*(\d+)",
    "accumulation": rf"{_START}(?:gas?|grad_?acc|(?:grad)?accum[a-z_]*|acc)[-_=]?(\d+){_WHOLE}",
    "devices": rf"(\d+)(?:x?gpu|x[ahv]100)s?|{_START}(?:n?gpus?|devices|dp)[_=]?(\d+)",
    "nodes": rf"(\d+)nodes?|{_START}n?nodes[_=]?(\d+)",
}


def simplified(name: str) -> str:
    """A name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def spellings(name: str) -> set[str]:
    """A name simplified, with its section and without."""
    return {simplified(name), simplified(_SECTION.sub("", name.casefold()))}


@functools.lru_cache(maxsize=2**16)
def rank(name: str, role: str) -> int | None:
    """Which of the role's patterns the name fits first, if any."""
    own = spellings(name)
    if role in _NESTED and SETTING.match(name) and not re.search(f"[./]{_HELD_OUT}[./]", name):
        own.add(simplified(re.split("[./]", name)[-1]))
    fits = (i for i, pattern in enumerate(ROLES[role]) for x in own if re.fullmatch(pattern, x))
    return next(fits, None)


def best(names: Iterable[str], role: str) -> list[str]:
    """Those of `names` that are the most telling for a role."""
    ranks = {name: found for name in names if (found := rank(name, role)) is not None}
    return [name for name in ranks if ranks[name] == min(ranks.values())]


def having(names: Iterable[str], role: str) -> list[str]:
    """All of `names` that fit a role."""
    return [name for name in names if rank(name, role) is not None]


def meant(given: str, names: Sequence[str]) -> list[str]:
    """Those of `names` that a user may mean by the `given` one."""
    alike = [name for name in names if simplified(name) == simplified(given)]
    near = [name for name in names if spellings(name) & spellings(given)]
    return [given] if given in names else alike or near


def states_a_size(name: str) -> bool:
    """Whether a name holds a batch size in one of the usual spellings."""
    return re.search(IN_A_NAME["batch size"], name, re.IGNORECASE) is not None


def is_loss(name: str) -> bool:
    """Whether the name is that of a metric which falls as a model improves."""
    words = r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|ce|r?mse|mae|wer|bp[bc])(?![a-z])"
    return re.search(words, name, re.IGNORECASE) is not None


def is_score(name: str) -> bool:
    """Whether the name is that of a metric which as a rule rises."""
    words = r"(?<![a-z])(acc|accuracy|auc|f1|bleu|rouge|reward|score|map|m?iou|top.?\d)(?![a-z])"
    return re.search(words, name, re.IGNORECASE) is not None


def is_known(name: str) -> bool:
    """Whether the name is usual for any role."""
    return len(name) < 60 and any(rank(name, role) is not None for role in ROLES)


def listed(names: Sequence[str]) -> str:
    """The first few names, quoted and cut short, for a one-line message."""
    shown = ", ".join(quoted(name) for name in names[:12])
    return shown + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")


def quoted(cell: object) -> str:
    """A cell or a name for a one-line message."""
    text = str(cell)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
