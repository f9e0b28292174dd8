"""A budget of time, on a clock that only the simulator moves."""

import time

import pytest

import agilerl
from agilerl.errors import UsageError
from simulators import QUICK, Choice


class Slow(Choice):
    now, cost = 0.0, 1.0

    def step(self, action):
        Slow.now += self.cost
        return super().step(action)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    monkeypatch.setattr(Slow, "now", 0.0)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: Slow.now)


def train(algorithm="DQN", hyperparameters=None, **options):
    values = {"anneal_lr": True, "batch_size": 16, "learn_step": 32} | (hyperparameters or {})
    options = {"seconds": 1000, "instances": 1, "out": "run", "hyperparameters": values} | options
    return agilerl.train(algorithm, Slow, **QUICK, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"population": 3}, {"target": 5}, {"algorithm": "PPO"}, {"fitness": "is_success"}],
    ids=str,
)
def test_a_run_uses_its_time_and_ends_within_it(options):
    run = train(**options)
    assert 950 < Slow.now <= 1000
    assert run.seconds == Slow.now
    assert run.steps > 300
    assert 10 <= run.score_episodes < 100


@pytest.mark.parametrize("cost", [0.4, 3])
def test_schedules_follow_a_change_of_pace(cost, monkeypatch):
    def change(row):
        if row["seconds"] > 300:
            monkeypatch.setattr(Slow, "cost", cost)

    run = train(hyperparameters={"lr": 0.001}, population=1, callback=change)
    assert 900 < Slow.now <= 1000
    sizes = [row["annealed_lr"] for row in run.history]
    assert sizes[0] > 0.0009
    assert sizes[-1] < 0.0001


def test_steps_may_end_it_sooner():
    assert train(steps=100).steps == 100


def test_a_resume_has_what_is_left_or_a_new_total():
    def stop(row):
        if row["seconds"] > 400:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(callback=stop)
    run = agilerl.resume("run", task=Slow, progress=False)
    assert 950 < run.seconds <= 1000
    again = agilerl.resume("run", task=Slow, progress=False)
    assert (again.steps, again.score) == (run.steps, run.score)
    assert again.score_episodes >= 10
    longer = agilerl.resume("run", task=Slow, seconds=1500, progress=False)
    assert 1400 < longer.seconds <= 1500
    assert agilerl.resume("run", task=Slow, steps=1600, progress=False).steps == 1600
    assert 2800 < agilerl.resume("run", task=Slow, seconds=3000, progress=False).seconds <= 3000


@pytest.mark.parametrize("seconds", [0, -5, "soon"])
def test_it_must_be_a_positive_number(seconds):
    with pytest.raises(UsageError, match=r"training.seconds must be"):
        train(seconds=seconds)


def test_a_new_total_cannot_be_below_the_time_that_is_gone():
    train(steps=100)
    with pytest.raises(UsageError, match="already taken"):
        agilerl.resume("run", task=Slow, seconds=60)
