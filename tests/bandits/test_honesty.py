"""What a table's score rests on, and what its champion gives away."""

from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from gymnasium import spaces

import agilerl
from agilerl_bandits.tables.encoding import TableEncoding
from agilerl_bandits.tables.parsing import ParsedTable
from agilerl_bandits.tables.raw import read_raw_table
from agilerl_bandits.tables.splitting import split

QUICK = {"label": "arm", "population": 1, "seed": 0, "progress": False}


def people(rows=200, width=3):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(rows, width)).round(4)).add_prefix("x")
    return frame.assign(arm=np.where(frame.x0 > 0, "up", "down"))


def read(frame, format=2, **options):
    return ParsedTable.of(
        read_raw_table(frame, ["arm"]), {"label": "arm", **options}, format=format
    )


def fit(frame, **options):
    reading = read(frame, **options)
    return TableEncoding.fit(reading, np.arange(len(frame))), reading


def parts(frame, seed=0, **options):
    return [frame.iloc[rows] for rows in split(read(frame, **options), None, seed)]


@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_on_one_side_and_count_once(seed):
    rng = np.random.default_rng(seed)
    base = people(100)
    if seed % 2:
        base = pd.DataFrame(rng.choice(list("abcd"), (100, 9))).assign(arm=base.arm)
    frame = base.loc[rng.permutation(base.index.repeat(rng.integers(1, 7, 100)))]
    train, select, score = parts(frame.assign(id=rng.permutation(len(frame))), seed)
    held = [*select.index, *score.index]
    assert len(held) == len(set(held)) == 30 and not set(held) & set(train.index)
    assert len(train) == (~frame.index.isin(held)).sum()


@pytest.mark.parametrize(("width", "noise"), [(4, 1e-4), (20, 0.01)])
def test_near_copies_stay_on_one_side(width, noise):
    frame = pd.concat([people(250, width)] * 6)
    frame.iloc[:, :width] += np.random.default_rng(0).normal(0, noise, (1500, width))
    owners = [set(part.index) for part in parts(frame)]
    assert sum(map(len, owners)) == 250 and len(owners[0]) > 160


@pytest.mark.parametrize("rows", [60, 500, 4000])
@pytest.mark.parametrize("causes", [1, 2, 3, 6])
def test_rows_that_are_close_by_chance_are_not_joined(rows, causes, caplog):
    rng = np.random.default_rng(rows)
    frame = pd.DataFrame(rng.normal(size=(rows, causes)) @ rng.normal(size=(causes, 6)))
    assert len(parts(frame.assign(arm=frame[0] > 0))[0]) == 0.7 * rows
    assert "copies" not in caplog.text


def test_a_repeated_table_of_few_values_has_copies():
    bits = np.random.default_rng(0).choice(1024, (150, 1), replace=False) >> np.arange(10) & 1
    train, *held = parts(pd.concat([pd.DataFrame(bits).assign(arm=people(150).arm)] * 5))
    assert sum(map(len, held)) == 45 and not set(pd.concat(held).index) & set(train.index)


def test_rows_that_are_equal_by_chance_are_all_trained_on(caplog):
    rng = np.random.default_rng(0)
    town = rng.integers(40, size=2000)
    frame = pd.DataFrame({"day": rng.integers(2, size=2000), "arm": town % 3})
    for name, size in (("town", 1), ("county", 2), ("region", 4)):
        frame[name] = [f"{name} {chr(0x430 + number // size)}!" for number in town]
    train, select, score = parts(frame)
    assert (len(train.drop_duplicates()), len(select), len(score)) == (80, 300, 300)
    assert "copies" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"ignore": "PatientID"}])
def test_one_persons_rows_stay_together(options):
    frame = people().assign(PatientID=np.arange(200) // 4 * 3)
    owners = [set(part.PatientID) for part in parts(frame, **options)]
    assert list(map(len, owners)) == [35, 8, 7] and len(set.union(*owners)) == 50


def test_a_run_of_format_1_keeps_its_rules():
    frame = pd.concat([people(50).assign(v=["3.1", "3.10"] * 25, user_id=range(0, 150, 3))] * 2)
    encoding, reading = fit(frame, format=1, categorical="v")
    assert [feature.name for feature in encoding.features] == ["x0", "x1", "x2", "user_id"]
    assert list(map(len, split(reading, None, 0))) == [70, 15, 15]


RANDOM = np.random.default_rng(2)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("Order No.", RANDOM.choice(10**8, 200), None),
        ("ticket", 7_000_000 + RANDOM.integers(1, 900, 200).cumsum(), None),
        ("left", np.sort(RANDOM.choice(400, 200, replace=False)), None),
        ("token", [f"k-{n:x}-z" for n in RANDOM.integers(900, size=200)], None),
        ("who", [f"Kim <kim.{c}@example.invalid>" for c in "abcd"] * 50, None),
        ("account", 900 + np.arange(200) ** 2, None),
        ("followers_num", np.random.default_rng(3).lognormal(7, 1.5, 200).astype(int), "number"),
        ("passengerid", np.arange(200) * 77 % 1009, None),
        ("House price", 300_000 + np.arange(200) ** 2, "number"),
        ("store_id", [11, 12, 40, 41] * 50, "category"),
        ("release", ["2.1", "2.10", "2.2", "2.3"] * 50, "category"),
        ("room", ["7", "07", "8", "9"] * 50, "category"),
        ("income", np.sort(RANDOM.choice(np.arange(20_000, 90_000), 200, replace=False)), "number"),
        ("paid", RANDOM.choice(5000, 200, replace=False), "number"),
        ("education_num", [9, 10, 13, 16] * 50, "number"),
        ("price", ["2.10", "2.25", "3.00", "4.50"] * 50, "number"),
        ("hour", ["07", "08", "11", "23"] * 50, "number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ids_codes_and_measurements_are_told_apart(name, values, kind, caplog):
    found = read(people().assign(**{name: values})).columns.get(name)
    assert (found and found.kind) == kind
    assert kind or f"{name!r} holds" in caplog.text


def test_a_data_frames_totals_are_no_arm():
    frame = people(30, 1)
    summed = pd.concat([frame, frame.sum().to_frame("Total").T])
    named = pd.concat([frame, pd.DataFrame({"x0": [1.5], "arm": ["Total"]})], ignore_index=True)
    assert read(summed).label.arms == read(named).label.arms == ["down", "up"]
    assert len(read(frame.assign(arm=["part", "total"] * 15)).arms) == 30


def test_a_row_without_names_still_has_a_place_for_its_id():
    encoding = fit(people().assign(user_id=np.arange(200) * 2))[0]
    assert encoding.order[-1] == "user_id" and encoding.encode_row([0, 0, 0, 7]).shape == (1, 3)


def test_the_user_has_the_last_word():
    frame = people().assign(order_id=np.arange(200) * 2, code=["007", "120"] * 100)
    columns = read(frame, numeric="order_id,code").columns
    assert columns["order_id"].kind == "number" and list(columns["code"].column.values) == [7, 120]
    with pytest.raises(ValueError, match="both categorical and numeric"):
        read(frame, numeric="code", categorical="code")


def test_zeros_tell_arms_and_levels_apart():
    frame = people().assign(arm=["1.9", "1.10"] * 100, v=["5.20", "5.2", "6.10", "6.10"] * 50)
    encoding = fit(frame)[0]
    assert encoding.label.arms == ["1.10", "1.9"]
    rows = [encoding.encode_row([0, 0, 0, v])[0, 3:] for v in ("6.10", 6.1, "5.20", 5.2, "5.200")]
    assert np.array(rows).tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_a_wide_category_is_one_hot_up_to_a_limit_that_is_announced(caplog):
    names = [f"shop {chr(0x4E00 + n)}" for n in range(1030)]
    frame = people(3090, 1).assign(shop=names * 3, last=[0.0, 2.0] * 1545)
    encoding, reading = fit(frame)
    contexts = encoding.encode(reading.columns)
    rows = contexts[np.arange(1030)]
    assert (rows[:, 1:-1] == np.eye(1030, 1024)).all() and (contexts[5] == rows[5]).all()
    assert rows[:2, -1] == pytest.approx(np.arcsinh([-1, 1]))
    assert "'shop' has 1,030 levels in the training rows. The 1,024 commonest" in caplog.text


def test_a_champion_holds_no_rows_or_names_and_still_goes_on_exactly():
    frame = people(120, 12).assign(doctor=["Quillfeather", "Ravensworth", "Stonebridge"] * 40)
    run = agilerl.train("NeuralTS", frame, steps=150, **QUICK)
    pulled = run.best.history["obs"].numpy().copy()
    run.best.save_checkpoint("again.safetensors")
    for path in (run.out / "best" / "agent.safetensors", Path("again.safetensors")):
        assert b"ravensworth" not in path.read_bytes().lower()
        for tensor in safetensors.numpy.load_file(path).values():
            if tensor.ndim > 1 and tensor.shape[-1] == pulled.shape[1]:
                rows = tensor.reshape(-1, pulled.shape[1])
                sizes = np.linalg.norm(rows, axis=1)[:, None] * np.linalg.norm(pulled, axis=1)
                assert (np.abs(rows @ pulled.T) <= 0.98 * sizes).all()

    loaded, records = agilerl.load(run.out), frame.to_dict("records")
    assert np.array_equal(loaded.estimates(records[0]), run.best.estimates(records[0]))
    for agent in (loaded, run.best):
        for row in records[:20]:  # these rewards would soon undo an agent with no memory
            agent.report(agent.pull(row), 0.5)
    assert np.array_equal(loaded.estimates(records[0]), run.best.estimates(records[0]))
    assert agilerl.evaluate(loaded, frame).mean > 0.8


class Closed(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), [5.0, 1.0, 5.0][action], True, False, {}

    def action_masks(self):
        return [False, True, False]


def test_masks_may_come_from_a_method_under_wrappers():
    settings = {"training.eval_steps": 2, "training.score_episodes": 2}
    env, options = gymnasium.wrappers.TimeLimit(Closed(), 5), QUICK | {"label": None}
    assert agilerl.train("NeuralUCB", env, steps=8, settings=settings, **options).score == 1


def test_statistics_that_the_champion_would_lose_are_refused():
    with pytest.raises(ValueError, match="NormalizeObservation keeps running statistics"):
        agilerl.train("NeuralUCB", gymnasium.wrappers.NormalizeObservation(Closed()), steps=8)
