"""Compares AdamW with Muon on the built-in transformer, and AdamW under each `hyper_scaling`.

Run `python -m experiments.language_model --data FILE [STUDY...]` to train, which can be stopped
and resumed. Without `--data` it prints the table of the kept results.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import optax

import cbs_jax as cbs
from cbs_jax.optim.schedules import cosine_schedule, with_warmup
from experiments.markdown import table
from experiments.paper.keeping import keep

RESULTS = Path(__file__).parent / "results" / "language_model"
CONTEXT, TOKENS, SIZES, SEEDS = 64, 1_000_000, (2, 4, 8, 16, 32, 64), 3
# The size at which a rule leaves AdamW's settings as they are.
REFERENCE_SIZE = 16


def _annealed(learning_rate: Any, total_steps: Any) -> optax.Schedule:
    return with_warmup(cosine_schedule(learning_rate, total_steps), 0.05 * total_steps)


def adamw(
    learning_rate: Any,
    total_steps: Any,
    b1: Any = 0.9,
    b2: Any = 0.95,
    eps: Any = 1e-8,
    weight_decay: Any = 0.1,
) -> optax.GradientTransformation:
    rate = _annealed(learning_rate, total_steps)
    return optax.adamw(rate, b1, b2, eps, weight_decay=weight_decay)


def muon(learning_rate: Any, total_steps: Any) -> optax.GradientTransformation:
    """Muon on the blocks' matrices, and AdamW on the embeddings, the norms and the output layer."""

    def hidden_matrices(params: Any) -> Any:
        dense = sum(name.startswith("Dense") for name in params)
        hidden = {f"Dense_{number}" for number in range(dense - 1)}
        matrix = optax.contrib.MuonDimensionNumbers()
        return jax.tree.map_with_path(
            lambda path, _: matrix if path[0].key in hidden else None,
            params,
            is_leaf=lambda node: isinstance(node, optax.MaskedNode),
        )

    return optax.contrib.muon(
        _annealed(learning_rate, total_steps),
        weight_decay=0.1,
        adam_b2=0.95,
        adam_weight_decay=0.1,
        muon_weight_dimension_numbers=hidden_matrices,
        # This gives Muon's updates the size of AdamW's, so that one rate suits both.
        consistent_rms=0.2,
    )


STUDIES: dict[str, tuple[Any, dict[str, Any]]] = {
    "adamw": (adamw, {}),
    "muon": (muon, {}),
} | {
    rule: (adamw, {"hyper_scaling": rule, "lr_batch": REFERENCE_SIZE})
    for rule in ("half-life", "sde", "timescale")
}


def train(name: str, data: Path, out: Path) -> None:
    text, (optimizer, options) = cbs.load_text(data, context=CONTEXT), STUDIES[name]
    model = cbs.make_model("transformer", num_classes=text.num_classes)
    result = cbs.scan(
        cbs.Problem.from_flax(model, data=text.train, eval_data=text.test),
        optimizer,
        batch_sizes=SIZES,
        fixed_tokens=TOKENS,
        learning_rates=0.01,
        lr_scaling="tuned",
        seeds=SEEDS,
        statistics=False,
        timing=False,
        out=out / name,
        **options,
    )
    if result.finished:
        keep(result, RESULTS / name)


def results_table() -> str:
    """Each kept study's final losses and answers."""

    def answer(found: Any) -> str:
        ends = ("open" if end is None else f"{end:.1f}" for end in found.interval or ())
        span = f" ({' to '.join(ends)})" if found.interval else ""
        return f"{found.value:.1f}{span}" if found.value else "none"

    rows = []
    for name in STUDIES:
        if (RESULTS / name).exists():
            group: Any = cbs.fit(RESULTS / name).groups[0]
            losses = (f"{point.final_loss:.3f}" for point in group.points)
            rows.append([name, *losses, answer(group.b_star), answer(group.recommended)])
    return table(["", *(f"b = {size}" for size in SIZES), "`b_star`", "`recommended`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), metavar="STUDY")
    parser.add_argument("--data", type=Path, help="the text to train on")
    parser.add_argument("--out", type=Path, default=Path("cbs-results-language-model"))
    arguments = parser.parse_args()
    for name in arguments.studies if arguments.data else ():
        train(name, arguments.data, arguments.out)
    print(results_table())


if __name__ == "__main__":
    main()
