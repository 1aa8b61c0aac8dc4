"""What a back end declares decides both its errors and the manual's table."""

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.backend.support import FEATURES, Support
from gemmsmith.cpu.backend import CpuBackend
from gemmsmith.cuda.backend import CudaBackend
from tools import support_table

X = np.ones((8, 8), np.float32)
USES = {
    "products": ("`@`", lambda x: x @ x),
    "groups": ("gs.grouped_matmul", lambda x: gs.grouped_matmul(x, x, ends=[3, 8])),
    "quantized": ("`@`", lambda x: x @ gs.Quantized(x.astype("i1"), x[:1], **COLUMNS)),
    "convolution": ("gs.conv", lambda x: gs.conv(x[None], x[None])),
    "element-wise": ("np.tanh", lambda x: np.tanh(x)),
    "C library": ("np.cos", lambda x: np.cos(x)),
    "complex exp": ("np.exp", lambda x: np.exp(x * 1j)),
    "sum": (".mean()", lambda x: x.mean(1)),
    "prod": ("np.prod", lambda x: np.prod(x, 1)),
    "max": (".max()", lambda x: x.max(1)),
    "min": (".min()", lambda x: x.min(1)),
    "argmax": (".argmax()", lambda x: x.argmax(1)),
    "argmin": ("np.argmin", lambda x: np.argmin(x, 1)),
    "largest": ("gs.topk", lambda x: gs.topk(x, 2)),
    "smallest": ("gs.topk", lambda x: gs.topk(x, 2, largest=False)),
    "logsumexp": ("gs.logsumexp", lambda x: gs.logsumexp(x, 1)),
    "moments": (".std()", lambda x: x.std(0)),
    "take": ("np.take_along_axis", lambda x: np.take_along_axis(x, x.astype(int)[:, :1], 1)),
    "indices": ("np.take_along_axis", lambda x: np.take_along_axis(x, x.astype(int)[:, :1], 1)),
    "blocks": ("gs.quantize", lambda x: gs.quantize(x, "int8", block=(1, 4))),
    "scans": ("gs.cumsum", lambda x: gs.cumsum(x)),
}
COLUMNS = {"format": "int8", "block": (None, 1)}


@pytest.mark.parametrize("feature", USES)
def test_an_error_names_the_operation_its_line_and_the_way_out(monkeypatch, feature):
    monkeypatch.setattr(CpuBackend, "support", Support("toy", {feature: "Try this."}, {}))
    name, function = USES[feature]
    with pytest.raises(gs.FusionError) as caught:
        gs.fuse(function)(X)
    first, place, *_, last = str(caught.value).splitlines()
    assert first.startswith(f"cannot fuse {name} ") and first.endswith("on the toy back end")
    assert place.endswith(f'test_support.py", line {function.__code__.co_firstlineno}')
    assert last == "Try this."


def test_an_error_has_pytorchs_spelling(monkeypatch):
    monkeypatch.setattr(CpuBackend, "support", Support("toy", {"logsumexp": "Try this."}, {}))
    with pytest.raises(gs.FusionError, match=r"cannot fuse \.log_softmax\(\) on the toy back end"):
        gs.fuse(lambda x: (x @ x).log_softmax(1))(torch.ones(4, 4))


@pytest.mark.parametrize("feature", USES)
def test_the_gpu_plans_exactly_what_it_declares(feature):
    fused = gs.fuse(USES[feature][1])
    if feature in CudaBackend.support.lacks:
        with pytest.raises(gs.FusionError, match="on the CUDA back end"):
            fused.plan(X, target="sm_90")
    else:
        assert fused.plan(X, target="sm_90").launches


def test_the_manuals_table_is_current():
    for support in (CpuBackend.support, CudaBackend.support):
        assert {*support.lacks, *support.remarks} <= FEATURES.keys()
    assert support_table.PAGE.read_text() == support_table.page()
