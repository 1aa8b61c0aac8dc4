"""A refusal names PyTorch's function as it was written, with the user's line and a way out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs
from tests.graph.checks import assert_points_at

Z = torch.arange(-6.0, 6).reshape(4, 3)
DROPOUT = nn.Dropout()

# A step, its name in the error, words of the way out, and that way out if it stays inside `fuse`.
REFUSED = [
    (lambda z: torch.median(z), "torch.median", "outside", None),
    (lambda z: torch.linalg.inv(z), "torch.linalg.inv", "outside", None),
    (lambda z: torch.special.i0(z), "torch.special.i0", "outside", None),
    (lambda z: F.gumbel_softmax(z), "F.gumbel_softmax", "outside", None),
    (lambda z: nn.RReLU()(z), "F.rrelu", "outside", None),
    (lambda z: z.item(), ".item()", "outside", None),
    (lambda z: Z.dist(z), ".dist()", "outside", None),
    (lambda z: z.grad, "the attribute .grad", "outside", None),
    (lambda z: z.round(decimals=1), ".round() with these arguments", "outside", None),
    (lambda z: torch.round(z, decimals=1), "torch.round with these arguments", "outside", None),
    (lambda z: z.view(torch.int32), ".view() of", "outside", None),
    (lambda z: z.to("meta"), ".to() for a move", "outside", None),
    (lambda z: z.type("torch.cuda.FloatTensor"), ".type() for a move", "outside", None),
    (lambda z: F.dropout(z), "F.dropout in training", "mask", None),
    (lambda z: DROPOUT(z), "F.dropout in training", ".eval()", None),
    (lambda z: torch.dropout(z, 0.5, True), "torch.dropout in training", "mask", None),
    (lambda z: F.batch_norm(z, z[0], z[1], training=True), "F.batch_norm in", ".eval()", None),
    (lambda z: z + torch.rand(3), "an array of shape (3,) that was not passed", "Pass it", None),
    (lambda z: torch.abs(z, out=-z), "torch.abs with `out=`", "result", torch.abs),
    (lambda z: z.add_(1), ".add_() writing into an array", "Return", lambda z: z + 1),
    (lambda z: F.relu(z, inplace=True), "F.relu writing into an array", "Return", F.relu),
    (
        lambda z: (-z).detach().add_(z),
        ".add_() in place across",
        "z + y",
        lambda z: (-z).detach() + z,
    ),
    (
        lambda z: z if z.sum() > 0 else -z,
        "a branch",
        "torch.where",
        lambda z: torch.where(z.sum() > 0, z, -z),
    ),
    (
        lambda z: torch.sin(z + 0j).real,
        "torch.sin of complex",
        ".real",
        lambda z: torch.sin((z + 0j).real),
    ),
    (lambda z: (z + 0j).tanh(), ".tanh() of complex", ".real", None),
    (lambda z: (z + 0j) ** 5, "`**` of complex", ".real", None),
    (lambda z: F.softmax(z + 0j, 1), "F.softmax of complex", ".real", None),
]


@pytest.mark.parametrize(
    ("step", "name", "advice", "instead"), REFUSED, ids=[x[1] for x in REFUSED]
)
def test_refusals(step, name, advice, instead):
    with pytest.raises(gs.FusionError) as caught:
        gs.fuse(step)(Z)
    assert_points_at(caught.value, step, name, advice)
    if instead:
        torch.testing.assert_close(gs.fuse(instead).reference(Z), step(Z.clone()))


def test_layers_that_are_refused_in_training_fuse_after_eval():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3))
    fused = gs.fuse(lambda z, *state: F.batch_norm(model[0](z), *state, training=model.training))
    state = model[1].running_mean, model[1].running_var
    with pytest.raises(gs.FusionError, match="in training"):
        fused.reference(Z, *state)
    model.eval()
    torch.testing.assert_close(fused.reference(Z, *state), model(Z))


def test_what_is_quantised_can_be_detached():
    def product(x, cut):
        return gs.quantize(cut(x), "int8", block=(1, None)) @ x.T

    x = Z.clone().requires_grad_()
    with gs.Handle(provider="reference"):
        with pytest.raises(gs.FusionError, match=r"gs\.quantize.*\n.*test_errors.*\n.*\nDetach"):
            gs.fuse(product)(x, torch.positive).sum().backward()
        gs.fuse(product)(x, torch.detach).sum().backward()
    torch.testing.assert_close(x.grad, Z.sum(0).expand(4, 3), atol=0.1, rtol=0)
