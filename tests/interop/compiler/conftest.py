import pytest
import torch

import gemmsmith as gs
from gemmsmith.interop.torch.compiler import inductor
from gemmsmith.interop.torch.compiler.subgraphs import Subgraph


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def names(monkeypatch):
    """Those of the regions, from the last of each graph to its first."""
    found, register = [], Subgraph.register
    monkeypatch.setattr(Subgraph, "register", lambda x: found.append(x.name) or register(x))
    return found


@pytest.fixture
def lowered(monkeypatch):
    """The operators of each graph that Inductor is to lower. They run eagerly instead."""
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._inductor import compile_fx

    def record(module, examples, **_):
        calls = (x for x in module.graph.nodes if x.op == "call_function")
        graphs.append([x.target.__name__.partition(".")[0] for x in calls])
        return boxed_nop(module, examples)

    graphs = []
    monkeypatch.setattr(compile_fx, "compile_fx_inner", record)
    monkeypatch.setattr(inductor, "_can_compile", lambda _: True)
    return graphs


@pytest.fixture
def one_thread():
    """On a busy machine, thousands of tiny parallel steps would each wait for a core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with gs.Handle(threads=1):
        yield
    torch.set_num_threads(before)
