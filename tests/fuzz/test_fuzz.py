import pytest

from tests.fuzz.cases import FAMILY, check


@pytest.mark.parametrize("family", range(24))
def test_a_few_cases_of_a_family(family):
    for seed in range(family * FAMILY, family * FAMILY + 3):
        check(seed)
