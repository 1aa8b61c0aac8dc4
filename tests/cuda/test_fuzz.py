"""The seeded fuzzer's cases on a device."""

import pytest

from tests.fuzz import cases


@pytest.mark.slow
@pytest.mark.parametrize("family", range(12))
def test_a_case_of_a_family(device, family):
    cases.check(family * (cases.FAMILY + 1), device.name)


def test_a_run_counts_its_cases_and_its_failures(monkeypatch, capsys):
    monkeypatch.setattr(cases, "check", lambda seed, device: 1 / (seed - 150))
    assert cases.main(["0", "500", "150", "--device", "cuda-sim"]) == 1
    assert "4 cases of 3 families on cuda-sim: 1 failed" in capsys.readouterr().out
