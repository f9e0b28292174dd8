"""Keywords, a manifest and the defaults as one frozen value."""

import dataclasses

import pydantic
import pytest

from agilerl.protocols import Capabilities, TaskTraits
from agilerl.training.building import build
from agilerl.training.config import Config, Keywords
from agilerl.training.parallel import PopulationWrapper, join_scores, split_evaluation


def parse(**keywords):
    return Config.parse("dqn", Keywords.of({"task": "CartPole-v1", "seed": 0, **keywords}))


def test_defaults_are_written_out_and_nothing_can_change():
    config = parse(steps=1000, population=2, hyperparameters={"gamma": 0.9, "lr": (0.1, 0.4)})
    training = config.manifest.training
    assert (training.evo_steps, training.selection) == (100, "tournament")  # five generations
    assert (config.entry.name, config.defaults & {"steps", "evo_steps"}) == ("DQN", {"evo_steps"})
    assert config.defaults & {"gamma", "lr", "tau"} == {"tau"}
    assert config.hyperparameters["lr"] == pytest.approx(0.2)  # the middle of a log range
    assert "lr" in config.ranges and "gamma" not in config.ranges
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1
    with pytest.raises(pydantic.ValidationError):
        training.steps = 1


def test_resolving_gives_a_new_value_that_parses_to_itself():
    settings = {"training.eval_loop": 3, "environment.num_envs": 2}
    config = parse(population=1, engine="plain", settings=settings)
    before = config.manifest.data()
    loop, resolved = build(config)
    loop.population.close()
    assert config.manifest.data() == before
    training = resolved.manifest.training
    assert (training.eval_loop, training.eval_episodes, training.score_episodes) == (None, 6, 100)
    again = Config.parse_resumed(resolved.manifest, Keywords())
    assert again.manifest.data() == resolved.manifest.data()


def test_optional_attributes_have_defaults_and_pass_through_a_wrapper():
    class HeldOut:
        fixed_episodes, measure, steps, other = True, "accuracy", 3, 1

    assert Capabilities.of(object()) == Capabilities(False, False, "", None)
    assert TaskTraits.of(HeldOut()) == TaskTraits("accuracy", 100)
    wrapper = PopulationWrapper(inner := HeldOut())
    wrapper.steps += 1
    inner.drifting_scores = True
    assert dataclasses.astuple(Capabilities.of(wrapper))[:3] == (True, True, "accuracy")
    assert inner.steps == 4 and not hasattr(wrapper, "other")


def test_an_evaluation_is_divided_by_agents_or_else_by_episodes():
    by_agents = split_evaluation(3, 5, [7], 2, fixed_episodes=False)
    assert by_agents == {0: (slice(0, 2), 5, [7]), 1: (slice(2, 3), 5, [7])}
    requests = split_evaluation(2, 2, [7], 3, fixed_episodes=False)
    assert requests == {0: (slice(2), 1, [7, 1]), 1: (slice(2), 1, [7, 2])}
    assert join_scores(2, requests, {0: [[1], [2]], 1: [[3], [4]]}) == [[1, 3], [2, 4]]
    assert split_evaluation(1, 9, [7], 3, fixed_episodes=True) == {0: (slice(0, 1), 9, [7])}
