import pytest

from tests.fuzz import programs, states
from tests.fuzz.cases import FAMILY, check


@pytest.mark.parametrize("family", range(24))
@pytest.mark.sweep(2)
def test_a_few_cases_of_a_family(family):
    for seed in range(family * FAMILY, family * FAMILY + 3):
        check(seed)


@pytest.mark.parametrize("seed", [0, 1, 2, 55, 92])
def test_a_pytorch_program(seed):
    programs.check(seed, calls=2)


@pytest.mark.parametrize("seed", range(20))
def test_a_function_of_changing_state(seed):
    states.check(seed)
