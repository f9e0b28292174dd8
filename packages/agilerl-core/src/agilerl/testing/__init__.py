"""The contract that every algorithm keeps, built in or from a plugin.

Each check takes an installed algorithm's name, and raises AssertionError with the reason. None
needs a test framework. With pytest:

    @pytest.mark.parametrize("check", agilerl.testing.CHECKS)
    def test_contract(check):
        check("MyAlgorithm")

Further keywords are `observation_space` and `action_space`, for the probe task, and those of
`agilerl.train`, such as `hyperparameters` and `network`.
"""

from agilerl.testing.checks import (
    CHECKS,
    check_algorithm,
    check_clones,
    check_engines,
    check_learns,
    check_mutations,
    check_resumes,
)
from agilerl.testing.probe import Probe

__all__ = [
    "CHECKS",
    "Probe",
    "check_algorithm",
    "check_clones",
    "check_engines",
    "check_learns",
    "check_mutations",
    "check_resumes",
]
