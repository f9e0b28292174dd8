import pytest

import agilerl.testing


@pytest.mark.parametrize("check", agilerl.testing.CHECKS)
def test_contract(check):
    check("MunchausenDQN")


def test_the_mutation_and_the_selection_rule():
    agilerl.testing.check_mutation("shrink_perturb")
    agilerl.testing.check_strategy("truncation")
