"""Every team keeps the contract of an algorithm."""

import pytest
from gymnasium import spaces

from agilerl import algorithms, testing
from teams import HEAD, THREE, Ruled

BOX = spaces.Box(1, 5, (1,))
OFF_POLICY = {"share_policies": True, "batch_size": 16, "learn_step": 32, "policy_freq": 1}
ON_POLICY = {"update_epochs": 1, "batch_size": 48}
CASES = {
    "MADDPG": (BOX, OFF_POLICY),
    "MATD3": (THREE, OFF_POLICY),
    "VDN": (THREE, {"batch_size": 16, "learn_step": 32}),
    "QMIX": (THREE, {"batch_size": 16, "learn_step": 32, "recurrent": True, "max_seq_len": 4}),
    "IPPO": (THREE, ON_POLICY),
    "MAPPO": (BOX, ON_POLICY),
}
ONE_SIDE = {"environment.config.team_sides": "one"}


def options(name, **more):
    actions, hyperparameters = CASES[name]
    return {"action_space": actions, "network": HEAD, "hyperparameters": hyperparameters | more}


@pytest.mark.parametrize("name", CASES)
def test_it_learns(name):
    quick = {"learn_step": 8, "batch_size": 128, "lr_actor": 2e-3, "lr_critic": 1e-2, "n_step": 1}
    quick |= {"random_steps": 400}
    quick = {"lr": 5e-3, "update_epochs": 4} if name.endswith("PPO") else quick
    if name in ("VDN", "QMIX"):
        quick = {"lr": 5e-3, "learn_step": 8, "batch_size": 64, "recurrent": False}
    settings = {"training.evo_steps": 192, "training.eval_episodes": 6}
    given = options(name, gamma=0.1, **quick) | {"network": None}
    testing.check_learns(name, **given, settings=settings)


@pytest.mark.parametrize(
    "check",
    [
        *(testing.check_mutations, testing.check_clones, testing.check_resumes),
        pytest.param(testing.check_seeds, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_its_state_is_whole(name, check):
    settings = {"training.evo_steps": 32, "training.eval_episodes": 2, "environment.num_envs": 8}
    if check is not testing.check_resumes:  # only a run's own state depends on detecting them
        settings |= ONE_SIDE
    check(name, **options(name), settings=settings)


# These two run all the code of MADDPG's and IPPO's updates too, and tracing is slow.
@pytest.mark.parametrize("name", ["MATD3", "MAPPO"])
def test_it_compiles_with_masks_and_dictated_actions_and_learns_as_when_plain(name, monkeypatch):
    monkeypatch.setattr(getattr(algorithms, name), "probe_task", lambda make: Ruled())
    testing.check_engines(name, ("compiled",), **options(name))


@pytest.mark.parametrize("recurrent", [False, True])
def test_qmix_compiles_with_masks_and_learns_as_when_plain(recurrent):
    testing.check_engines("QMIX", ("compiled",), **options("QMIX", recurrent=recurrent))
