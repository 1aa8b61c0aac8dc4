"""A first product waits for no code that it does not need."""

from tests import processes

UNNEEDED = ("cpu.chains", "cpu.scans", "cpu.scatters", "cuda.backend", "interop")
UNNEEDED += ("schedule.chains.recognition", "schedule.chains.chunks")


def test_a_plain_product_imports_little():
    loaded = processes.run("check(); print(*sys.modules)").split()
    assert "gemmsmith.cpu.backend" in loaded
    assert not [x for x in loaded if x.removeprefix("gemmsmith.").startswith(UNNEEDED)]
