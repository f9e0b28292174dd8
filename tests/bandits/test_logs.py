"""Learning from a log, and the estimate of what the new policy is worth."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import agilerl
from agilerl.cli import main
from agilerl.protocols import parts_of
from agilerl_bandits.tables.doubly_robust import estimate
from agilerl_bandits.tables.encoding import TableEncoding
from agilerl_bandits.tables.logs import Events, ParsedLog
from agilerl_bandits.tables.reward_model import RewardModel, cross_fitted
from agilerl_bandits.tables.splitting import event_groups, split_events
from support import assert_same_runs

COLUMNS = {"action": "arm", "reward": "paid", "propensity": "p"}
QUICK = {"steps": 40, "population": 1, "seed": 0, "progress": False}
QUICK |= {"settings": {"training.evo_steps": 20}}


def logged(rows=400, seed=0):
    """`up` pays in 90% of rows with x > 0 and `down` in 90% of the others, and else each in 10%.

    The logger pulls `up` three times in four, and so earns 0.5.
    """
    rng = np.random.default_rng(seed)
    x, up = rng.normal(size=rows).round(5), rng.random(rows) < 0.75
    paid = rng.random(rows) < np.where(up == (x > 0), 0.9, 0.1)
    arms = np.where(up, "up", "down")
    return pd.DataFrame({"x": x, "arm": arms, "paid": paid * 1, "p": np.where(up, 0.75, 0.25)})


def events_of(frame, **options):
    log = ParsedLog.read(frame, COLUMNS | options)
    encoding = TableEncoding.fit(log.table, np.arange(len(frame)))
    groups = event_groups(log.table, log.propensities)
    contexts = encoding.encode(log.table.columns)
    return Events(contexts, log.table.arms, log.rewards, log.propensities, groups)


def always(arm, arms, rewards, propensities, predicted=0.0, groups=None):
    """The estimate for a policy that always pulls `arm`."""
    rows = np.arange(len(arms))
    columns = arms, np.array(rewards, float), np.broadcast_to(propensities, len(rows))
    events = Events(None, *map(np.array, columns), rows if groups is None else groups)
    return estimate(events, rows, np.full(len(rows), arm), np.full(len(rows), predicted), "abc")


# The estimator


def test_the_estimate_is_the_prediction_and_the_weighted_residual():
    found = always(0, [0, 0, 1, 1], [1, 0, 1, 0], [0.5, 0.25, 0.5, 0.75], predicted=0.2)
    assert found.terms == pytest.approx([0.2 + 2 * 0.8, 0.2 - 4 * 0.2, 0.2, 0.2])
    parts = parts_of(found.scores()[0])
    assert (found.value.value, parts["logged"], parts["gain"]) == pytest.approx((0.4, 0.5, -0.1))
    assert parts["effective_rows"] == pytest.approx(6**2 / (2**2 + 4**2))
    assert found.describe().startswith("Do not trust this estimate: the log overlaps too little")


def test_without_skew_or_weights_the_interval_is_students():
    found = always(0, [0] * 100, [0, 1] * 50, 1.0)
    margin = 1.9842 * math.sqrt(0.25 / 99)
    assert found.value == pytest.approx((0.5, 0.5 - margin, 0.5 + margin), abs=1e-5)
    assert found.gain == (0, 0, 0) and not found.doubts
    assert "0.500 (95% interval 0.400 to 0.600)" in found.describe()


def test_rare_rewards_get_wilsons_upper_bound():
    found = always(0, [0] * 1000, [1] * 3 + [0] * 997, 1.0)
    assert found.value.high == pytest.approx(0.00878, abs=5e-5)  # two errors would give 0.0064
    assert 0 < found.value.low < 0.00102
    assert "only 3 have a reward other than 0" in found.warning


def test_repeating_each_customers_row_does_not_narrow_the_interval():
    once = always(0, [0] * 100, [0, 1] * 50, 1.0)
    thrice = always(0, [0] * 300, [0, 1] * 150, 1.0, groups=np.arange(300) % 100)
    assert thrice.value == pytest.approx(once.value) and thrice.effective_rows == 100


def test_an_arm_that_was_never_logged_could_pay_anything():
    found = always(2, [0, 1] * 100, [0, 0, 1, 1] * 50, 0.5, predicted=0.7)
    assert found.value == pytest.approx((0.7, 0, 1)) and found.effective_rows == 0
    assert "in 100% of the rows the policy picks arms" in found.warning and "'c'" in found.warning
    assert "better" not in found.describe()


@pytest.mark.parametrize(("claimed", "mean"), [(0.25, "2.00"), (1.0, "0.50")])
def test_wrong_propensities_are_noticed(claimed, mean):
    arms, rewards = [0, 1] * 200, [0, 0, 1, 1] * 100
    assert f"weights average {mean} and not 1" in always(0, arms, rewards, claimed).warning
    assert not always(0, arms, rewards, 0.5).warning


def test_the_interval_covers_though_the_reward_model_is_wrong():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        arms = (rng.random(600) < 0.8) * 1
        rewards = rng.random(600) < np.where(arms, 0.5, 0.1)
        found = always(0, arms, rewards, np.where(arms, 0.8, 0.2), predicted=0.3)
        gain = 0.1 - 0.42
        covered.append([i.low <= x <= i.high for i, x in ((found.value, 0.1), (found.gain, gain))])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.035)


def test_the_reward_model_learns_but_never_from_the_row_that_it_predicts():
    events, rows = events_of(logged().assign(user_id=np.arange(400) // 2)), np.arange(400)
    up = RewardModel(events, rows).predict(rows, np.ones(400, int))
    x = events.contexts[rows][:, 0]
    assert up[x > 0.5].mean() > 0.75 and up[x < -0.5].mean() < 0.25
    changed = replace(events, rewards=np.where(rows == 0, 50, events.rewards))
    before, after = (cross_fitted(e, rows, events.arms, 0) for e in (events, changed))
    assert (before[:2] == after[:2]).all() and (before != after).mean() > 0.5


# Splitting


@pytest.mark.parametrize("contexts", [2, 60])
def test_equal_rows_are_separate_events(contexts):
    kind = np.arange(1200) % contexts
    frame = logged(1200).assign(x=kind, y=kind**2, z=-kind).sort_values("arm")
    parts = split_events(events_of(frame).groups, None, 0)
    assert list(map(len, parts)) == [840, 180, 180]
    assert sorted(np.concatenate(parts)) == list(range(1200))
    assert frame.x.iloc[parts.train].nunique() == contexts


def test_events_that_were_logged_twice_stay_together(caplog):
    frame = pd.concat([logged(200)] * 2)
    parts = split_events(events_of(frame).groups, 0.5, 0)
    assert [len(part) for part in parts] == [200, 100, 100]
    assert [frame.index[part].nunique() for part in parts] == [100, 50, 50]
    assert "taken for copies" in caplog.text


# Reading


def test_a_log_as_a_spreadsheet_saves_it():
    Path("log.csv").write_text(
        "Campaign 7\n\nSpend;Arm;Paid;P\n1,250;a;Yes;25%\n3;b;FALSE;0,5\n4;a;n;12,5 %\n"
        "5;none;2,5;1\nTotal;;3,5;\n"
    )
    log = ParsedLog.read("log.csv", COLUMNS)
    assert log.rewards.tolist() == [1, 0, 0, 2.5]
    assert log.propensities.tolist() == [0.25, 0.5, 0.125, 1]
    assert log.table.order == ["Spend"] and log.table.label.arms == ["a", "b", "none"]
    assert log.table.columns["Spend"].column.values[0] == 1.25  # as the other columns show
    truths = ParsedLog.read(logged(5).assign(paid=[True, False] * 2 + [True]), COLUMNS)
    assert truths.rewards.tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("p", "0", "above 0 and at most 1"),
        ("p", "-0.2", "above 0 and at most 1"),
        ("p", "25", "with its sign"),
        ("p", "120%", "at most 1"),
        ("p", "", "propensity is missing"),
        ("p", "high", "propensity cannot be read"),
        ("p", "$0.5", "unexpected unit"),
        ("paid", "NA", "reward is missing"),
        ("paid", "maybe", "reward cannot be read"),
        ("paid", "inf", "reward cannot be read"),
        ("paid", "1e40", "beyond"),
        ("arm", "", "action is missing"),
    ],
)
@pytest.mark.parametrize("row", [7, 39])
def test_a_bad_cell_is_named(column, cell, cause, row):
    frame = logged(40).astype(str)
    frame.loc[row, column] = cell
    frame.to_csv("log.csv", index=False)
    with pytest.raises(ValueError, match=cause) as error:
        agilerl.train("NeuralUCB", "log.csv", **COLUMNS, **QUICK, out="run")
    assert f"in row {row + 2}, column {column!r}" in str(error.value)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        (logged(40), {"propensity": None}, "Give --propensity too"),
        (logged(40), {"action": None, "reward": None}, "Give --action and --reward too"),
        (logged(40), {"label": "arm"}, "not both"),
        (logged(40), {"reward": "p"}, "cannot be the propensity, since it is the reward"),
        (logged(40), {"ignore": "paid"}, "given to --ignore"),
        (logged(40), {"reward": "won"}, "no column 'won' for the reward"),
        (logged(40), {"workers": 2, "population": 2}, "in one process"),
        (logged(40), {"settings": {"training.eval_steps": 5}}, "no meaning"),
        (logged(40).assign(paid=1), {}, "failures as well"),
        (logged(9), {}, "at least 20"),
        (dict, {}, "A log is a file or a data frame"),
    ],
)
def test_bad_options_are_refused(task, options, cause):
    with pytest.raises(ValueError, match=cause):
        agilerl.train("NeuralUCB", task, **COLUMNS | QUICK | options)


# Runs


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    logged(2000).to_csv(folder / "log.csv", index=False)
    return agilerl.train(
        "NeuralTS", folder / "log.csv", **COLUMNS, **QUICK | {"steps": 100}, out=folder / "run"
    )


def test_a_run_beats_the_logger_and_says_by_how_much(run):
    assert [run.best.act({"x": x}) for x in (-1, -0.3, 0.3, 1)] == ["down", "down", "up", "up"]
    assert run.parts["low"] < 0.9 < run.parts["high"] < run.parts["low"] + 0.2
    assert run.parts["gain_low"] < 0.4 < run.parts["gain_high"]
    assert run.parts["gain"] == pytest.approx(run.score - run.parts["logged"])
    assert "doubly robust" in run.measure and run.steps == run.updates == 100
    assert "is better" in run.caveat and "of 300 rows" in run.caveat
    assert "trust" not in run.caveat and run.parts["warnings"] == 0


def test_eval_repeats_the_runs_estimate(run, capsys):
    main(["eval", str(run.out), "--json"])
    again = json.loads(capsys.readouterr().out)
    assert again["mean"] == run.score and again["parts"] == run.parts


def test_another_log_is_scored_whole(run, caplog):
    agent, other = agilerl.load(run.out), logged(1000, seed=1)
    found = agilerl.evaluate(agent, other)
    assert len(found.returns) == 1000 and found.parts["low"] < 0.9 < found.parts["high"]
    renamed = other.rename(columns={"paid": "won"}).iloc[:, ::-1]
    assert agilerl.evaluate(agent, renamed, reward="won") == found and not caplog.text
    # A third arm took half of the pulls. Leaving its rows out would double the weights.
    third = pd.concat([other.assign(p=other.p / 2), logged(1000, 2).assign(arm="new", p=0.5)])
    parts = agilerl.evaluate(agent, third).parts
    assert parts["low"] < 0.9 < parts["high"] and not parts["warnings"]
    labels = other.assign(arm=np.where(other.x > 0, "up", "down"))
    assert agilerl.evaluate(agent, labels, label="arm").mean > 0.9


def test_the_training_log_is_recognised_when_it_has_grown(run, caplog):
    grown = pd.concat([logged(2000), logged(100, seed=1)])
    assert agilerl.evaluate(agilerl.load(run.out), grown).parts["warnings"] == 1
    assert "trained on rows of this log" in caplog.text


def test_a_tables_champion_is_estimated_on_a_log():
    table = logged().assign(arm=lambda frame: np.where(frame.x > 0, "up", "down"))[["x", "arm"]]
    agent = agilerl.train("NeuralUCB", table, label="arm", **QUICK).best
    assert agilerl.evaluate(agent, logged(seed=1), **COLUMNS).parts["gain_low"] > 0.2
    with pytest.raises(ValueError, match="Give --propensity too"):
        agilerl.evaluate(agent, logged(), action="arm", reward="paid")


def test_the_champion_serves_and_holds_no_rows(run):
    (file,) = (run.out / "best").iterdir()
    assert all(1400 not in array.shape for array in safetensors.numpy.load_file(file).values())
    agent = agilerl.load(run.out)
    assert agent.estimates([1.0])[1].max() < 0.1  # it is as sure as the log made it
    for _ in range(5):
        pull = agent.pull({"x": 1.0})
        agent.report(pull.id, float(pull.arm == "up"))
    assert (agent.act([1.0]), agent.act([-1.0])) == ("up", "down")


def test_scoring_rows_change_nothing_but_the_score():
    frame = logged()
    rows = split_events(np.arange(400), None, 0).score
    flipped = frame.assign(paid=np.where(frame.index.isin(rows), 1 - frame.paid, frame.paid))
    a, b = (agilerl.train("NeuralUCB", log, **COLUMNS, **QUICK) for log in (frame, flipped))
    assert [row["members"] for row in a.journal] == [row["members"] for row in b.journal]
    assert a.score > 0.7 and b.score < 0.3


def test_the_default_budget_follows_the_log_and_a_target_ends_it():
    options = {"population": 1, "seed": 0, "progress": False, "target": 0.7}
    run = agilerl.train("NeuralUCB", logged(4000), **COLUMNS, **options, out="run")
    assert f"steps: {20 * 2800 // 64}\n" in Path("run/config.yaml").read_text()
    assert run.solved and run.steps < 200


def test_the_command_a_manifest_and_a_resumed_run_agree(capsys):
    logged().to_csv("log.csv", index=False)
    training = {"steps": 40, "evo_steps": 5, "pop_size": 2, "seed": 0}
    manifest = {
        "algorithm": {"name": "NeuralUCB"},
        "environment": {"name": "log.csv", "config": COLUMNS | {"held_out": 0.5}},
        "training": training,
        "replay_buffer": {"max_size": 150},
    }
    Path("run.yaml").write_text(json.dumps(manifest))
    whole = agilerl.train("run.yaml", out="whole", progress=False)
    command = "train NeuralUCB log.csv --action arm --reward paid --propensity p --held-out 0.5"
    command += " --steps 40 --population 2 --seed 0 --set training.evo_steps=5"
    main([*command.split(), "--set", "replay_buffer.max_size=150", "--out", "typed", "--quiet"])
    assert whole.caveat in capsys.readouterr().out and "of 100 rows" in whole.caveat
    assert_same_runs("whole", "typed")

    def stop(row):
        if row["generation"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        agilerl.train("run.yaml", out="cut", progress=False, callback=stop)
    assert agilerl.resume("cut", progress=False).caveat == whole.caveat
    assert_same_runs("whole", "cut")

    logged().replace(0.75, 0.7).to_csv("log.csv", index=False)
    with pytest.raises(ValueError, match="log has changed"):
        agilerl.resume("cut", steps=50, progress=False)
