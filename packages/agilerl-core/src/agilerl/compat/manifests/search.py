"""The sections `selection_strategy` and `mutation`."""

from collections.abc import Mapping

from agilerl.compat.manifests.draft import Draft
from agilerl.errors import UsageError, integer, refuse_unknown, truth
from agilerl.runs.manifest import plain_key

_PROBABILITIES = {"no_mut": 0.4, "arch_mut": 0.2, "new_layer": 0.2}
_PROBABILITIES |= {"params_mut": 0.2, "act_mut": 0.0, "rl_hp_mut": 0.2}
_FACTORS: dict[str, object] = {"shrink_factor": 0.8, "grow_factor": 1.2, "scale": None}
_BRACKETS = {
    "n_winners": "winners",
    "n_survivors": "survivors",
    "n_open_for_migration": "migrants",
    "n_losers": "losers",
}
_THEIRS = ("strategy", "name", "n_subpopulations", "evolution_frequency_ratios", *_BRACKETS)
SECTION = "tournament_selection"


def translate(draft: Draft) -> None:
    if (section := draft.take("selection_strategy")) is not None:
        if draft.get(SECTION) is not None:
            raise UsageError(f"Give selection_strategy or {SECTION}, not both.")
        draft.set(SECTION, section)
    draft.move("training.population_size", "training.pop_size")
    draft.default("training.pop_size", 1)
    if truth("training.hpo", draft.take("training.hpo") or False):
        draft.default(SECTION, {})
        if not draft.get("mutation"):
            draft.set("mutation", {"probabilities": {}})
    selects = draft.get(SECTION) is not None and bool(draft.get("mutation"))
    _mutation(draft)
    given = {key: draft.take(f"{SECTION}.{key}") for key in _THEIRS}
    strategy = plain_key(given["strategy"] or "tournament")
    refuse_unknown("selection strategy", [strategy], ("tournament", "multi_frequency"))
    draft.default("training.selection", strategy if selects else "none")
    if strategy == "tournament" and (
        stray := [key for key in _THEIRS[2:] if given[key] is not None]
    ):
        raise UsageError(f"{stray[0]} needs `strategy: multi_frequency`.")
    if strategy == "multi_frequency":
        _multi_frequency(draft, given)
    else:
        # Every place is contested, and then every member draws a mutation, the best too.
        for key, value in {"tournament_size": 2, "turnover": 1, "mutate_all": True}.items():
            draft.default(f"{SECTION}.{key}", value)
    if draft.get("training.selection") != strategy:
        draft.remove("multi_frequency")
        draft.remove(SECTION)


def _multi_frequency(draft: Draft, given: dict[str, object]) -> None:
    if other := draft.mapping(SECTION):
        raise UsageError(f"{min(other)} has no meaning with `strategy: multi_frequency`.")
    draft.remove(SECTION)
    count = integer("n_subpopulations", given["n_subpopulations"] or 2, 2, 2048)
    periods = given["evolution_frequency_ratios"] or [1, *range(5, 5 * count, 5)]
    if not isinstance(periods, list) or len(periods) != count:
        raise UsageError(f"evolution_frequency_ratios needs {count} numbers, not {periods!r}.")
    draft.default("multi_frequency.periods", periods)
    for theirs, ours in _BRACKETS.items():
        draft.default(f"multi_frequency.{ours}", given[theirs])
    quarter = max(round(draft.count("training.pop_size", 1) // count / 4), 1)
    for name, size in {"winners": quarter, "survivors": 0, "migrants": quarter}.items():
        draft.default(f"multi_frequency.{name}", size)


def _mutation(draft: Draft) -> None:
    """One mutation changes one hyperparameter by a factor. Nothing is drawn from a whole range."""
    weights = _PROBABILITIES if draft.get("mutation") else {"no_mut": 1}
    for name, weight in weights.items():
        draft.default(f"mutation.probabilities.{name}", weight)
    draft.default("mutation.rl_hp_selection", {})
    for name, bounds in draft.mapping("mutation.rl_hp_selection").items():
        if isinstance(bounds, Mapping) and "min" in bounds:
            draft.set(f"mutation.rl_hp_selection.{name}", _FACTORS | dict(bounds))
    for key, value in {"hyperparameter_share": 0, "redraw": 0, "spread": False}.items():
        if draft.get("training.selection") != "leader":
            draft.default(f"mutation.{key}", value)
    draft.only("mutation.dormant_threshold", [0.01], "dormant_mut renews units below 0.01.")
    for key in ("min_latent_dim", "max_latent_dim"):
        draft.move(f"mutation.network.{key}", f"network.{key}")
    for theirs, ours in (("encoder", "encoder_config"), ("head_net", "head_config")):
        for key in draft.mapping(f"mutation.network.{theirs}"):
            draft.move(f"mutation.network.{theirs}.{key}", f"network.{ours}.{key}")
        draft.take(f"mutation.network.{theirs}")
    refuse_unknown("key of mutation.network", draft.mapping("mutation.network"), ())
    draft.take("mutation.network")


def evolve_every(draft: Draft, generations: int) -> None:
    """For members that are scored more often than they evolve."""
    if generations > 1 and draft.get(SECTION) is not None:
        draft.default(f"{SECTION}.period", generations)
    if isinstance(periods := draft.get("multi_frequency.periods"), list):
        slower = [generations * integer("A period", period) for period in periods]
        draft.set("multi_frequency.periods", slower)


def generation_steps(draft: Draft, evolution: int, evaluation: int) -> int:
    """From the steps between evolutions and between scores. Evolving needs a fresh score."""
    if draft.get("training.selection") == "none" or draft.count("training.pop_size", 1) == 1:
        return evaluation
    if evolution % evaluation:
        return evolution
    evolve_every(draft, evolution // evaluation)
    return evaluation
