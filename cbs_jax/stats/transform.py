"""The statistics as an optax transformation, for anyone's training loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbs_jax.errors import InputError, check_count
from cbs_jax.optim.alias import as_transformation
from cbs_jax.optim.rules import PyTree
from cbs_jax.stats.history import History
from cbs_jax.stats.noise import NOISE_COLUMNS, Noise, Spread, observe_noise
from cbs_jax.stats.record import Statistics
from cbs_jax.stats.summary import summarise, summarise_layer
from cbs_jax.stats.trajectory import COLUMNS, Trajectory, observe_step, start_trajectory
from cbs_jax.stats.view import find_moment, rule_numbers, view_of


class StatisticsState(NamedTuple):
    """Arrays only, so that it can be checkpointed like any optimizer state."""

    trajectory: Trajectory
    noise: History
    spread: Spread | None  # Of the micro-batches so far, around `optax.MultiSteps`.
    # For each array of the parameters: the latest reductions, and sums of its σ² and ‖∇f‖².
    layers: PyTree
    rule: jax.Array
    batch_size: jax.Array
    inner: optax.OptState


def track_statistics(
    *,
    inner: optax.GradientTransformation | optax.MultiSteps | None = None,
    batch_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Records statistics of training for `get_statistics`, and changes no update.

    First in a chain it sees the gradients and the parameters. Around `inner` it also sees the
    updates and the moments. σ² needs more than one gradient a step: wrap `optax.MultiSteps`, or
    call `update(..., noise=result.noise)` with a result of `cbs_jax.value_and_grad`.

    Args:
      inner: the optimizer to wrap.
      batch_size: the examples behind each gradient that `update` gets.
    """
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if not isinstance(inner, optax.GradientTransformation | optax.MultiSteps | None):
        raise InputError("inner must be an optax transformation, such as cbs_jax.adam(1e-3)")
    core = inner.inner_opt if isinstance(inner, optax.MultiSteps) else inner
    wrapped = optax.with_extra_args_support(as_transformation(inner) or optax.identity())

    def init(params: PyTree) -> StatisticsState:
        leaves, state = jax.tree.leaves(params), wrapped.init(params)
        accumulates = isinstance(state, optax.MultiStepsState)
        return StatisticsState(
            trajectory=start_trajectory(leaves, with_m=inner is not None),
            noise=History.empty(len(NOISE_COLUMNS)),
            spread=Spread.empty(leaves) if accumulates else None,
            layers=jax.tree.map(lambda _: jnp.zeros(len(COLUMNS), float), params),
            rule=jnp.array(rule_numbers(core), float),
            batch_size=jnp.zeros((), jnp.int32),
            inner=state,
        )

    def update(
        grads: PyTree,
        state: StatisticsState,
        params: PyTree = None,
        *,
        noise: Noise | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, StatisticsState]:
        if not isinstance(noise, Noise | None):
            raise InputError("noise= takes the `noise` of a result of cbs_jax.value_and_grad")
        updates, inner_state = wrapped.update(grads, state.inner, params, **extra_args)
        given = gradient = jax.tree.leaves(grads)
        if not given:
            return updates, state._replace(inner=inner_state)
        examples = noise.parts * noise.examples if noise else batch_size or 0
        spread, core_state, stepped, weight = state.spread, inner_state, True, jnp.ones(())
        if spread is not None:
            before, core_state = state.inner, inner_state.inner_opt_state
            stepped = inner_state.gradient_step > before.gradient_step
            # MultiSteps may refuse a micro-batch.
            accepted = stepped | (inner_state.mini_step > before.mini_step)
            spread = optax.tree.where(accepted, spread.add(given, before.mini_step == 0), spread)
            if noise is None and batch_size is not None:
                given, noise = spread.mean, spread.noise(batch_size)
            # H is that of a whole step only after its last micro-batch.
            gradient, examples, weight = spread.mean, examples * spread.parts, stepped

        view = view_of(core, core_state, jax.tree.unflatten(jax.tree.structure(grads), gradient))
        moves = None if inner is None else jax.tree.leaves(updates)
        position = None if params is None else jax.tree.leaves(params)
        if position and moves:
            position = optax.apply_updates(position, moves)
        trajectory, latest = observe_step(
            state.trajectory,
            gradient,
            position,
            moves,
            view,
            stepped,
        )
        kept = trajectory.steps > state.trajectory.steps
        rows, structure = jax.tree.flatten(state.layers)
        layers = jnp.stack(rows)
        layers = layers.at[:, :-2].set(jnp.where(kept, latest, layers[:, :-2]))
        history = state.noise
        if noise is not None:
            history, parts = observe_noise(
                history, trajectory.steps, given, noise, view, weight * kept
            )
            layers = layers.at[:, -2:].add(parts)
        return updates, StatisticsState(
            trajectory=trajectory,
            noise=history,
            spread=spread,
            layers=jax.tree.unflatten(structure, list(layers)),
            rule=state.rule,
            batch_size=jnp.where(kept, examples, state.batch_size),
            inner=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def get_statistics(
    opt_state: optax.OptState, params: PyTree = None, *, reference: PyTree = None
) -> Statistics:
    """Reads the state of `track_statistics`, wherever it is in `opt_state`. Call it outside `jit`.

    Args:
      opt_state: an optimizer state, or the `opt_state` of an `nnx.Optimizer`.
      params: the current parameters. Without them, all that depends on a point θ is None.
      reference: the theorem's θ; `params` by default.
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, StatisticsState))
    found = [node for node in nodes if isinstance(node, StatisticsState)]
    if len(found) != 1:
        raise InputError(
            f"this state holds {len(found)} sets of statistics; put track_statistics() in the "
            "optimizer once, or pass the part of the state that holds one"
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
        raise InputError("get_statistics returns plain numbers; call it outside jit")
    if reference is not None and params is None:
        raise InputError("a reference point also needs params, the current parameters")
    # NNX keeps each array in a variable.
    state = jax.tree.map(
        lambda x: jax.tree.leaves(x)[0], found[0], is_leaf=lambda x: hasattr(x, "get_value")
    )
    if state.rule.ndim > 1:
        raise InputError("this state has a leading axis of runs or devices; index one of them")

    total = float(np.sum(state.noise.weights))
    layers = {
        jax.tree_util.keystr(path, simple=True, separator="/"): summarise_layer(
            row, state.trajectory, start.size, total
        )
        for (path, row), start in zip(
            jax.tree.leaves_with_path(state.layers), state.trajectory.start, strict=True
        )
    }
    return summarise(
        state.trajectory,
        state.noise,
        rule=state.rule,
        batch_size=int(state.batch_size) or None,
        params=None if params is None else jax.tree.leaves(params),
        reference=None if reference is None else jax.tree.leaves(reference),
        m=jax.tree.leaves(find_moment(state.inner, state.trajectory.start, ("m",))),
        layers=layers,
    )
