"""How often the 95% interval from a simulated log covers a policy's true value.

python benchmarks/logged_bandits.py estimator --logs 300
python benchmarks/logged_bandits.py runs --logs 6

Each log has a world of its own, whose mean rewards are known. The true value of a policy is its
mean on 20,000 fresh contexts. `estimator` scores a linear policy, fitted to the training rows, on
the scoring rows as a run does. It also scores it on a second log as `agilerl.evaluate` does, and
refits it with importance weights. `runs` calls `agilerl.train` with its defaults.
"""

import argparse
import json
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measuring import write_result

import agilerl
from agilerl.plugin_api import Array
from agilerl.protocols import parts_of
from agilerl_bandits.tables.columns import TypedColumn
from agilerl_bandits.tables.doubly_robust import Estimate, estimate
from agilerl_bandits.tables.encoding import Contexts, Feature
from agilerl_bandits.tables.logs import Events
from agilerl_bandits.tables.raw import Column
from agilerl_bandits.tables.reward_model import RewardModel, cross_fitted
from agilerl_bandits.tables.splitting import split_events

RESULTS = Path(__file__).with_name("results") / "logged_bandits"
ARMS, NAMES, FRESH = 4, ["x0", "x1", "x2", "x3"], 20_000
Record = dict[str, float]
Policy = Callable[[Array], Array]


class Kind(NamedTuple):
    rows: int
    epsilon: float = 1.0
    """The logging policy pulls at random this often, and otherwise by a rule of its own."""
    base: float = -1.0
    """The log odds of a usual reward."""
    amounts: bool = False
    """Whether a success pays a log-normal amount with mean 1, and not 1."""
    contexts: int = 0
    """How many distinct ones there are, if few."""
    visits: int = 1
    """Rows for each customer, who has one context and a lasting taste for each arm."""


KINDS = {
    "uniform": Kind(4_000),
    "epsilon 0.2": Kind(4_000, 0.2),
    "epsilon 0.05": Kind(4_000, 0.05),
    "rare": Kind(8_000, base=-4.5),
    "rare, epsilon 0.2": Kind(8_000, 0.2, base=-4.5),
    "amounts": Kind(4_000, 0.5, base=-2.0, amounts=True),
    "12 contexts": Kind(4_000, 0.5, contexts=12),
    "customers": Kind(4_000, 0.5, visits=5),
}


class World:
    def __init__(self, name: str, seed: int) -> None:
        self.kind, self.rng = KINDS[name], np.random.default_rng([seed, *name.encode()])
        self._linear, self._curved, noise = self.rng.normal(0, 0.4, (3, len(NAMES), ARMS))
        self._rule = self._linear + 2 * noise
        self._few = self.rng.normal(size=(self.kind.contexts, len(NAMES)))
        self.fresh = self._contexts(FRESH)
        self._means = self.means(self.fresh)

    def _contexts(self, count: int) -> Array:
        if self.kind.contexts:
            return self._few[self.rng.integers(self.kind.contexts, size=count)].round(3)
        return self.rng.normal(size=(count, len(NAMES))).round(3)

    def means(self, x: Array) -> Array:
        odds = self.kind.base + x @ self._linear + np.tanh(x * np.roll(x, 1, 1)) @ self._curved
        return 1 / (1 + np.exp(-odds))

    def _logging(self, x: Array) -> Array:
        greedy = np.eye(ARMS)[(x @ self._rule).argmax(1)]
        return self.kind.epsilon / ARMS + (1 - self.kind.epsilon) * greedy

    def log(self) -> pd.DataFrame:
        kind, rng, rows = self.kind, self.rng, np.arange(self.kind.rows)
        customers = rows // kind.visits
        x = self._contexts(kind.rows // kind.visits)[customers]
        chances = self._logging(x)
        arms = (chances.cumsum(1)[:, :-1] < rng.random((kind.rows, 1))).sum(1)
        tastes = rng.random((kind.rows, ARMS))[customers, arms]
        rewards = (tastes < self.means(x)[rows, arms]).astype(float)
        if kind.amounts:
            rewards *= rng.lognormal(-0.5, 1, kind.rows)
        return pd.DataFrame(x, columns=NAMES).assign(
            customer_id=customers, arm=arms, reward=rewards, p=chances[rows, arms]
        )

    def value(self, policy: Policy) -> float:
        return float(self._means[np.arange(FRESH), policy(self.fresh)].mean())

    def references(self) -> Record:
        logging_value = (self._means * self._logging(self.fresh)).sum(1).mean()
        return {"logging": float(logging_value), "best": float(self._means.max(1).mean())}


def typed(x: Array) -> dict[str, TypedColumn]:
    rows = np.arange(len(x))
    return {n: TypedColumn("number", Column(n, x[:, i], rows)) for i, n in enumerate(NAMES)}


def events_of(log: pd.DataFrame) -> Events:
    contexts = Contexts([Feature(name, "number") for name in NAMES], typed(log[NAMES].to_numpy()))
    return Events(
        contexts, *(log[name].to_numpy() for name in ("arm", "reward", "p", "customer_id"))
    )


def linear_policy(log: pd.DataFrame, weighted: bool = False) -> Policy:
    """Greedy for each arm's ridge regression."""
    x = np.column_stack([log[NAMES].to_numpy(), np.ones(len(log))])
    arms, rewards, p = (log[name].to_numpy() for name in ("arm", "reward", "p"))
    fits = []
    for arm in range(ARMS):
        weights = (arms == arm) / (p if weighted else 1)
        weighed = x.T * weights * (arms == arm).sum() / weights.sum()
        fits.append(np.linalg.solve(weighed @ x + np.eye(x.shape[1]), weighed @ rewards))
    matrix = np.array(fits).T
    return lambda contexts: (contexts @ matrix[:-1] + matrix[-1]).argmax(1)


def judged(found: Estimate) -> Record:
    """With the margin of the usual interval, which ignores skew, weights and groups."""
    usual = 1.96 * found.terms.std(ddof=1) / len(found.terms) ** 0.5
    return {"value": found.value.value, **parts_of(found.scores()[0]), "usual": float(usual)}


def estimator(name: str, seed: int) -> dict[str, Record]:
    world = World(name, seed)
    log = world.log()
    events = events_of(log)
    train, _, rows = split_events(events.groups, None, seed)
    policy = linear_policy(log.iloc[train])
    truth = {"true": world.value(policy), **world.references()}
    weighted = {"weighted": world.value(linear_policy(log.iloc[train], weighted=True))}
    chosen = policy(log[NAMES].to_numpy()[rows])
    predicted = RewardModel(events, train).predict(rows, chosen)
    held_out = estimate(events, rows, chosen, predicted, range(ARMS))

    log = world.log().head(len(log) // 4)
    events, rows, chosen = events_of(log), np.arange(len(log)), policy(log[NAMES].to_numpy())
    other = estimate(events, rows, chosen, cross_fitted(events, rows, chosen, seed), range(ARMS))
    return {"held out": judged(held_out) | truth | weighted, "other log": judged(other) | truth}


def runs(name: str, seed: int) -> dict[str, Record]:
    world = World(name, seed)
    log = world.log()
    with tempfile.TemporaryDirectory() as out:
        run = agilerl.train(
            "NeuralUCB",
            log,
            action="arm",
            reward="reward",
            propensity="p",
            seed=seed,
            out=out,
            device="cpu",
            progress=False,
        )

    def policy(x: Array) -> Array:
        contexts = run.best.table_encoding.encode(typed(x))[np.arange(len(x))]
        return run.best.infer(contexts)[:, :ARMS].argmax(1)

    truth = {"true": world.value(policy), **world.references()}
    return {"run": {"value": run.score, **run.parts} | truth}


def summary(records: Sequence[Mapping[str, float]], seeds: range) -> dict[str, object]:
    table = pd.DataFrame(records, index=seeds)
    error, gain, quiet = table.value - table.true, table.true - table.logging, table.warnings == 0
    covered = (table.low <= table.true) & (table.true <= table.high)
    gain_covered = (table.gain_low <= gain) & (gain <= table.gain_high)
    figures = {
        "logs": len(table),
        "covered": covered.sum(),
        "gain covered": gain_covered.sum(),
        "without a warning": quiet.sum(),
        "covered without a warning": covered[quiet].sum(),
        "mean error": error.mean(),
        "its standard error": error.sem(),
        "median width": (table.high - table.low).median(),
        "median effective rows": table.effective_rows.median(),
        **{f"mean {name} value": table[name].mean() for name in ("logging", "true", "best")},
    }
    if "usual" in table:
        figures["covered by the usual interval"] = (error.abs() <= table.usual).sum()
    if "weighted" in table:
        figures["gain from weighting"] = (table.weighted - table.true).mean()
        figures["that gain's standard error"] = (table.weighted - table.true).sem()
    misses = {
        "seeds whose interval is too high": table.low > table.true,
        "seeds whose interval is too low": table.high < table.true,
        "seeds whose gain is missed": ~gain_covered,
    }
    rounded = {name: float(f"{figure:.4g}") for name, figure in figures.items()}
    return rounded | {name: table.index[missed].tolist() for name, missed in misses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["estimator", "runs"])
    parser.add_argument("--logs", type=int, default=300, help="of each kind")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    logging.getLogger("agilerl").setLevel(logging.ERROR)
    seeds = range(options.first_seed, options.first_seed + options.logs)
    measure, results = {"estimator": estimator, "runs": runs}[options.part], {}
    for name in options.kinds:
        found = [measure(name, seed) for seed in seeds]
        for way in found[0]:
            results[f"{name}: {way}"] = figures = summary([one[way] for one in found], seeds)
            print(f"{name}: {way}", json.dumps(figures), flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    write_result(options.out / f"{options.part}.json", results)


if __name__ == "__main__":
    main()
