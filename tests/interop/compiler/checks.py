"""What the tests of the back end for `torch.compile` share."""

import copy
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.networks import Llama, Sizes
from gemmsmith.interop.torch.backend import compile_graph

TINY = Sizes(layers=1, width=128, hidden=256, heads=4, key_heads=2, words=72, positions=256)


def compiled(model, **options):
    return torch.compile(model, backend=compile_graph, fullgraph=True, **options)


def tokens(kind, *shape, device="cpu"):
    """With labels, for a Llama."""
    return [torch.randint(TINY.words, shape, device=device) for _ in range(1 + (kind is Llama))]


def outcome(function, *args, module=None):
    """The results, and the gradients of a sum of them with uneven weights."""
    results = tree_leaves(function(*args))
    given = args if module is None else module.parameters()
    if not any(x.requires_grad for x in results):
        return results
    weights = (torch.arange(1, 1 + x.numel(), device=x.device).cos().view(x.shape) for x in results)
    total = sum((x * y).sum() for x, y in zip(results, weights, strict=True))
    trained = [x for x in given if x is not None and x.requires_grad]
    return [*results, *torch.autograd.grad(total, trained, materialize_grads=True)]


@contextmanager
def products_in(precision):
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, precision
    try:
        yield
    finally:
        settings.fp32_precision = before


def is_near(found, wanted):
    """For results and gradients that have passed through a model in bfloat16."""
    pairs = zip(found, wanted, strict=True)
    return all((x - y).float().norm() <= 0.05 * y.float().norm() for x, y in pairs)


def operators_run(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return {event.name.removeprefix("aten::") for event in profile.events()}


def check_accuracy(model, args):
    """Against eager PyTorch and against float64, our error is at most 1.5 times Inductor's."""
    wide = copy.deepcopy(model).double()
    ours, theirs, eager = (
        outcome(f, *args, module=model)
        for f in (compiled(model, options={"inductor": True}), torch.compile(model), model)
    )
    for wanted in (eager, outcome(wide, *args, module=wide)):
        errors = [_errors(found, wanted) for found in (ours, theirs)]
        for own, peers in zip(*errors, strict=True):
            assert own <= 1.5 * peers + 1e-3, errors


def _errors(found, wanted):
    """Relative ones: of the result, and of all the gradients together."""
    parts = (
        [x[0].double(), torch.cat([y.double().flatten() for y in x[1:]])] for x in (found, wanted)
    )
    return [float((x - y).detach().norm() / y.detach().norm()) for x, y in zip(*parts, strict=True)]


def check_loss_curve(device, is_autocast):
    """Each token follows from the two before it, so there is something to learn."""
    text = torch.randint(TINY.words, (200, 8, 41), device=device)
    for i in range(2, 41):
        text[..., i] = (text[..., i - 1] + 1 + text[..., i - 2] % 3) % TINY.words

    def curve(model, wrap):
        run, optimizer, losses = wrap(model), torch.optim.AdamW(model.parameters(), 2e-3), []
        for batch in text:
            with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
                loss = run(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    model = Llama(TINY).to(device)
    found = curve(copy.deepcopy(model), lambda x: compiled(x, options={"inductor": True}))
    wanted = curve(model, lambda x: x)
    assert wanted[-1] < wanted[0] / 4
    torch.testing.assert_close(found, wanted, rtol=0.03 if is_autocast else 1e-3, atol=0)
