"""The contract suite names the mistake in each part of tests/plugins/careless."""

import pkgutil

import pytest

import agilerl
from agilerl import testing
from support import installed, with_slow

UNSEEDED = "an unseeded generator"
NUMPY, TORCH = "global generator of `np.random`", "global generator of `torch`"
BRIEF = {"training.evo_steps": 24, "training.eval_episodes": 2}


@pytest.fixture(scope="module", autouse=True)
def _plugins(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("site"), "stranger", "careless"):
        yield


SEEDS = {
    "NumpyExplorer": f"`explore` draws from the {NUMPY}",
    "TorchExplorer": f"`explore` draws from the {TORCH}",
    "UnseededExplorer": f"`explore` gives different results .* {UNSEEDED}",
    "FixedGenerator": "ignores its seed: its generator `noise`",
    "LateInit": f"constructor draws from the {TORCH}",
    "UnseededInit": f"constructor draws from {UNSEEDED}",
    "FixedInit": "ignores its seed: its actor starts with the same weights",
    "NoisyLoss": "A loss or a network draws from `np.random`",
}


@pytest.mark.parametrize("name", SEEDS)
def test_an_algorithm_that_ignores_its_seed(name):
    with pytest.raises(AssertionError, match=SEEDS[name]):
        testing.check_seeds(name)


STATE = {
    "Counting": "has lost the agent's `calls`[.]",
    "GlobalCounting": "has lost `careless.algorithms.STEPS`",
    "Centring": "has lost the agent's `mean_reward`[.]",
    "FixedGenerator": "has lost the agent's `noise`[.]",
    "UnseededExplorer": f"Two runs have one seed, .* {UNSEEDED}",
}


@pytest.mark.parametrize("name", with_slow(STATE, "Centring", "FixedGenerator", "UnseededExplorer"))
def test_an_algorithm_that_loses_state(name):
    with pytest.raises(AssertionError, match=STATE[name]):
        testing.check_resumes(name, settings=BRIEF)


@pytest.mark.slow
def test_attributes_that_are_saved_or_only_written_are_no_fault():
    testing.check_resumes("Mended", settings=BRIEF)


LEARNING = {
    "Ascending": "loss falls without bound, .* wrong sign",
    "Costs": "worse than chance, .* wrong sign",
    "Detached": "A loss has no gradient. Look for a `detach`",
    "WrongTermDetached": "no gradient reaches its actor. Look for a `detach`",
}


@pytest.mark.parametrize("name", LEARNING)
def test_an_algorithm_that_does_not_learn(name):
    with pytest.raises(AssertionError, match=LEARNING[name]):
        testing.check_learns(name, steps=96 if "Detached" in name else 576)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["Ascending", "Costs"])
def test_a_whole_budget_gives_it_no_lucky_pass(name, seed):
    with pytest.raises(AssertionError, match="wrong sign"):
        testing.check_learns(name, seed=seed)


MUTATIONS = {
    "torch_noise": TORCH,
    "numpy_choice": NUMPY,
    "unseeded_scale": UNSEEDED,
    "cooling": "has lost `careless.evolution.TEMPERATURE`",
    "silent": "changes the agent, but returns None",
    "tensor_record": "JSON values: .* Tensor",
    "freezing": "After freezing, its actor does not learn",
}


@pytest.mark.parametrize("name", with_slow(MUTATIONS, "cooling"))
def test_a_mutation(name):
    with pytest.raises(AssertionError, match=MUTATIONS[name]):
        testing.check_mutation(name, "Sarsa")


STRATEGIES = {
    "Shuffling": "`parents` draws from the global generator of `random`",
    "Redrawing": f"Two runs have one seed, .* {UNSEEDED}",
    "ClassMemory": "has lost `ClassMemory.leads`",
    "KeepsAnAgent": "`best`, could not be stored",
    "Ascending": "prefers the worse members",
    "HalfSaved": "has lost the strategy's `leads`[.]",
}


@pytest.mark.parametrize("name", with_slow(STRATEGIES, *list(STRATEGIES)[:-1]))
def test_a_strategy(name):
    with pytest.raises(AssertionError, match=STRATEGIES[name]):
        testing.check_strategy(name)


BLOCKS = {
    "UnseededWeights": f"constructor draws from {UNSEEDED}",
    "FixedWeights": "ignores its seed: the block starts with the same weights",
    "GlobalGrowth": f"`add_node` does not repeat .* {TORCH}",
    "ForgetsItsSeed": "must return the keywords that repeat it",
    "StaleInitDict": "After `add_node`, `init_dict`",
    "RunningMean": "loses its `mean`",
    "DetachedGate": "No gradient reaches its `gate.weight`",
    "Branching": "cannot run on the stacked path. Branching cannot be stacked.* control flow",
}


@pytest.mark.parametrize("name", with_slow(BLOCKS, "Branching"))
def test_a_block(name):
    with pytest.raises(AssertionError, match=BLOCKS[name]):
        testing.check_block(pkgutil.resolve_name(f"careless.blocks:{name}"), "Sarsa")


ENVIRONMENTS = {
    "GlobalStarts": NUMPY,
    "UnseededStarts": UNSEEDED,
    "SharedWind": "cannot restore its episodes .* share a generator",
    "Curriculum": "cannot restore its episodes .* keeps state from one episode to the next",
    "NobodySitsOut": "changed an environment that is not among its `indices`",
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_an_environment(name):
    with pytest.raises(AssertionError, match=ENVIRONMENTS[name]):
        testing.check_environment(f"careless.corridors:{name}")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Misfiled", "needs a population, such as ON_POLICY"),
        ("FlatTargets", r"targets must give target as .* \(\d+, 8\), not"),
    ],
)
def test_a_run_itself_refuses_a_wrong_population_or_shape(name, cause):
    with pytest.raises(ValueError, match=cause):
        agilerl.train(name, "corridor/3", steps=40, progress=False)
