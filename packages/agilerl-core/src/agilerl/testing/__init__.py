"""The contract that every algorithm, block, mutation, strategy and environment keeps.

Each check raises AssertionError with the reason. None needs a test framework. With pytest:

    @pytest.mark.parametrize("check", agilerl.testing.CHECKS)
    def test_contract(check):
        check("MyAlgorithm")

Further keywords are `observation_space` and `action_space`, for the probe task, and those of
`agilerl.train`, such as `hyperparameters` and `network`.
"""

from agilerl.testing.blocks import check_block
from agilerl.testing.checks import (
    CHECKS,
    check_algorithm,
    check_clones,
    check_engines,
    check_mutations,
)
from agilerl.testing.environments import check_environment
from agilerl.testing.evolution import check_mutation, check_strategy
from agilerl.testing.learning import check_learns
from agilerl.testing.probe import Probe
from agilerl.testing.resumes import check_resumes
from agilerl.testing.seeds import check_seeds

__all__ = [
    "CHECKS",
    "Probe",
    "check_algorithm",
    "check_block",
    "check_clones",
    "check_engines",
    "check_environment",
    "check_learns",
    "check_mutation",
    "check_mutations",
    "check_resumes",
    "check_seeds",
    "check_strategy",
]
