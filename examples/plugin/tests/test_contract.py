import pytest

import agilerl.testing


@pytest.mark.parametrize("check", agilerl.testing.CHECKS)
def test_contract(check):
    check("MunchausenDQN")
