"""The examples' own parts, on tiny budgets."""

import runpy

import agilerl
from support import ROOT

BRIEF = {"training.score_episodes": 1, "training.eval_episodes": 1, "training.eval_steps": 2}


def example(name):
    return runpy.run_path(str(ROOT / f"examples/marl/{name}.py"))


def briefly(monkeypatch, steps, **more):
    train = agilerl.train

    def short_train(*arguments, settings, hyperparameters, **options):
        settings = settings | BRIEF | {"training.evo_steps": steps, "environment.num_envs": 1}
        options |= {"hyperparameters": hyperparameters | {"batch_size": 2}, "population": 1}
        return train(*arguments, settings=settings, progress=False, **options, **more)

    monkeypatch.setattr(agilerl, "train", short_train)


def test_maddpg_learns_from_the_screen_of_space_invaders(monkeypatch):
    briefly(monkeypatch, 16, sides="one")  # detecting them would load the ROM 32 more times
    run = example("pixels")["train"](16)
    assert run.updates == 2 and list(run.parts) == ["first_0", "second_0"]
    assert any(p.ndim == 4 for p in run.best.actors["first_0"].parameters())


def test_a_connect_four_champion_plays_the_real_game(monkeypatch):
    briefly(monkeypatch, 8)
    parts = example("connect_four")
    run = parts["train"](8, seed=0)
    assert run.updates and parts["wins"](run.best, parts["blocker"], games=2) == 0
