"""Passes over a rollout in shuffled minibatches, for one on-policy member or for many."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from agilerl.data.normalizer import Observed, RunningMeanStd
from agilerl.data.rollout import Array, Rollout
from agilerl.engine.engine import Engine
from agilerl.envs.spaces import leaves_of

_log = logging.getLogger("agilerl")


def needs_errors(members: Sequence[Any]) -> bool:
    return any(member.target_kl is not None for member in members)


def learn_from(rollout: Rollout, members: Sequence[Any], engine: Engine) -> None:
    """The engine has begun with these members, keeping errors if they need that."""
    fields, rows, seen = _targets(rollout, members)
    # Processes that pool their gradients must take the same updates.
    ranks = members[0].learner.ranks
    fewest = np.min(ranks.each(list(map(len, rows))), 0)
    rows = [
        own if len(own) == count else member.rng.permutation(own)[:count]
        for member, own, count in zip(members, rows, fewest, strict=True)
    ]
    epochs = [m.update_epochs if len(own) else 0 for m, own in zip(members, rows, strict=True)]
    # Unless someone may stop early, all epochs go as one, which makes fuller rounds.
    stride = 1 if (measure := needs_errors(members)) else max(*epochs, 1)
    while any(epochs):
        plans = [
            _minibatches(member, own, min(stride, left))
            for member, own, left in zip(members, rows, epochs, strict=True)
        ]
        divergences = np.mean(ranks.each(_run(plans, fields, engine, measure)), 0)
        for i, member in enumerate(members):
            too_far = member.target_kl is not None and divergences[i] > member.target_kl
            epochs[i] = 0 if too_far else max(0, epochs[i] - stride)
    # Only now, since the stored log-probabilities rest on the statistics from before.
    for member, observations in zip(members, seen, strict=True):
        member.learner.normalizer.add(observations=observations)
    engine.catch_up(statistics=True)


def _targets(
    rollout: Rollout, members: Sequence[Any]
) -> tuple[dict[str, Array], list[Array], list[Observed]]:
    """The loss's fields by flat place, each member's rows of places, and what it observed."""
    rates = (np.array([getattr(m, name) for m in members]) for name in ("gamma", "gae_lambda"))
    size, players = rollout.owner.size, rollout.reward.shape[2:]
    by_place = (rollout.advantages(*rates), rollout.value, rollout.acting)
    advantages, values, acting = (each.reshape(size, *players) for each in by_place)
    returns = advantages + values
    fields = {name: x.reshape(size, *x.shape[2:]) for name, x in rollout.fields.items()}
    floats = [x.reshape(size, -1) for x in (advantages, *fields.values()) if x.dtype.kind == "f"]
    finite = np.all([np.isfinite(x).all(1) for x in floats], axis=0).reshape(rollout.owner.shape)
    if not finite[rollout.owner >= 0].all():
        _log.warning("Steps that hold or lead to NaN or infinity are left out of the rollout.")
    fields["advantage"], fields["target"] = np.zeros((2, size, *players), np.float32)
    observed, rows, seen = leaves_of(fields, "obs"), [], []
    for i, member in enumerate(members):
        learner, places = member.learner, np.flatnonzero((rollout.owner == i) & finite)
        rows.append(
            rollout.sequences(i, finite, learner.sequence_length) if "state" in fields else places
        )
        seen.append(learner.normalizer.measure(learner.encoding.samples(observed, places)))
        if len(places):
            fields["advantage"][places] = _standardised(advantages[places], acting[places])
            learner.normalizer.add(
                returns=RunningMeanStd.of([returns[places][acting[places]][:, None]])
            )
            mean, deviation = member.value_scale()
            fields["target"][places] = (returns[places] - mean) / deviation
    return fields, rows, seen


def _standardised(values: Array, counted: Array) -> Array:
    """Along the first axis, by the entries that are `counted`. The others become zero."""
    count = np.maximum(counted.sum(0), 1)
    centred = (values - (values * counted).sum(0) / count) * counted
    deviation = np.sqrt((centred**2).sum(0) / count)
    return centred / np.where(deviation > 0, deviation, 1)


def _minibatches(member: Any, rows: Array, epochs: int) -> Array:
    """[updates, batch, ...] places. An epoch's last batch is filled up from its first."""
    size = member.learner.batch_rows
    shape = -(-len(rows) // size), size
    orders = [np.resize(member.rng.permutation(len(rows)), shape) for _ in range(epochs)]
    return rows[np.concatenate([np.empty((0, size), np.int64), *orders])]


def _run(
    plans: Sequence[Array], fields: Mapping[str, Array], engine: Engine, measure: bool
) -> Array:
    """Take the planned updates. With `measure`, returns each member's mean error over them."""
    means, device = np.zeros(len(plans)), engine.device
    # Rows of no weight repeat one of the member's own, so that no other's data can reach it.
    filler = np.reshape([plan.max(initial=0) for plan in plans], (-1, *[1] * (plans[0].ndim - 1)))
    for first in range(0, max(map(len, plans)), engine.block_size):
        parts = [plan[first : first + engine.block_size] for plan in plans]
        counts = [len(part) for part in parts]
        places = np.full((max(counts), len(plans), engine.batch_size, *plans[0].shape[2:]), -1)
        for i, part in enumerate(parts):
            places[: len(part), i, : part.shape[1]] = part
        real, places = places >= 0, np.where(places >= 0, places, filler)
        batches = {
            name: value.take(places[..., 0] if name == "state" else places, axis=0)
            for name, value in fields.items()
        }
        batches |= {"real": real} if "state" in fields else {}
        engine.update({k: torch.from_numpy(v).to(device) for k, v in batches.items()}, counts)
        for i, errors in enumerate(engine.errors() if measure else ()):
            own = errors[len(errors) - counts[i] :, : plans[i].shape[1]]
            means[i] += own.sum() / max(1, len(plans[i]) * plans[i].shape[1])
    return means
