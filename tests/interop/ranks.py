"""One of two processes that check a fused layer under PyTorch's ways of distributing work.

python -m tests.interop.ranks STORE RANK CHECK...
"""

import copy
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gemmsmith as gs
from benchmarks.networks import Llama
from gemmsmith.interop.torch.backend import compile_graph
from tests.interop.compiler.checks import TINY


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(F.gelu(self.up(x))) + x


class FusedLayer(Layer):
    forward = gs.fuse(Layer.forward)


def models():
    torch.manual_seed(0)
    stock, fused = (nn.Sequential(kind(), kind()) for kind in (Layer, FusedLayer))
    fused.load_state_dict(stock.state_dict())
    return stock, fused


def assert_trains_alike(stock, wrapped):
    """Each process has half of the batch."""
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (stock, wrapped)]
    for _ in range(3):
        x = torch.randn(2, 4, 8)
        found, wanted = wrapped(x[dist.get_rank()]), stock(x)
        assert_close(found, wanted[dist.get_rank()])
        for y, optimiser in zip((wanted, found), optimisers, strict=True):
            optimiser.zero_grad()
            y.square().mean().backward()
            optimiser.step()


def ddp():
    stock, fused = models()
    assert_trains_alike(stock, nn.parallel.DistributedDataParallel(fused))


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    stock, fused = models()
    for module in (*fused, fused):
        fully_shard(module, mesh=mesh())
    assert_trains_alike(stock, fused)


def flat_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        stock, fused = models()
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        assert_trains_alike(stock, FullyShardedDataParallel(fused, **options))


def optimised_pair(weights=None):
    """Quantised weights are frozen, and the biases train."""
    stock, _ = models()
    ours = gs.torch.optimize(copy.deepcopy(stock), weights)
    stock.load_state_dict(ours.state_dict())
    for own, other in zip(stock.parameters(), ours.parameters(), strict=True):
        own.requires_grad_(other.requires_grad)
    return stock, ours


def optimised():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import parallel

    def frozen(model):
        return [x for x in model.parameters() if not x.requires_grad]

    for weights in (None, "int8"):
        for wrap in (
            nn.parallel.DistributedDataParallel,
            lambda x: fully_shard(x, mesh=mesh()),
            lambda x: fully_shard(x, mesh=mesh(), ignored_params={*frozen(x)}),
            lambda x: FullyShardedDataParallel(
                x, device_id=torch.device("cpu"), ignored_states=frozen(x)
            ),
        ):
            stock, ours = optimised_pair(weights)
            assert_trains_alike(stock, wrap(ours))

    stock, ours = optimised_pair()
    plan = {"*.up": parallel.ColwiseParallel(), "*.down": parallel.RowwiseParallel()}
    parallel.parallelize_module(ours, mesh(), plan)
    assert ours[0].up.weight.to_local().shape == (6, 8)
    x = torch.randn(4, 8, requires_grad=True)
    for model in (ours, torch.compile(ours, backend=compile_graph)):
        assert_close(*([y := f(x), *torch.autograd.grad(y.sum(), x)] for f in (model, stock)))


def compiled():
    """Buckets so small that Dynamo cuts the graph between them."""
    from torch.distributed.fsdp import fully_shard

    dist._DEFAULT_FIRST_BUCKET_BYTES = 100
    stock, _ = models()
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(stock), bucket_cap_mb=3e-4)
    assert_trains_alike(stock, torch.compile(wrapped, backend=compile_graph))

    llama, words = Llama(TINY), torch.randint(TINY.words, (2, 20))  # buckets end in two results
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(llama), bucket_cap_mb=0.2)
    for model in (llama, torch.compile(wrapped, backend=compile_graph)):
        with gs.Handle(provider="reference"):
            model(words, words).backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (wrapped, llama)))

    for layer in (ours := copy.deepcopy(stock)):
        layer.compile(backend=compile_graph)
        fully_shard(layer, mesh=mesh())
    assert_trains_alike(stock, fully_shard(ours, mesh=mesh()))


def mlp(x, up, bias, down):
    return F.gelu(x @ up + bias) @ down + x


def normalised(x, up, bias, down):
    z = x @ up + bias
    return torch.softmax(z - z.mean(0), -1) @ down


def dtensors():
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    whole, rows, columns, devices = Replicate(), Shard(0), Shard(1), mesh()
    for function, count, placements, expected in (
        (mlp, 6, (rows, whole, whole, whole), rows),
        (mlp, 6, (whole, columns, rows, rows), Partial()),
        (mlp, 6, (whole, columns, whole, whole), Partial()),
        (mlp, 6, (whole, whole, whole, columns), columns),
        (mlp, 6, (rows, columns, rows, rows), Partial()),
        (mlp, 5, (rows, whole, whole, whole), whole),
        (normalised, 6, (rows, rows, whole, whole), whole),
    ):
        plain = [torch.randn(x).requires_grad_() for x in ((count, 8), (8, 12), (12,), (12, 8))]
        pairs = zip(plain, placements, strict=True)
        given = [distribute_tensor(x.detach(), devices, [how]).requires_grad_() for x, how in pairs]
        found, wanted = gs.fuse(function)(*given), function(*plain)
        assert found.placements == (expected,), (placements, found.placements)
        assert_close(found.full_tensor(), wanted, atol=1e-4, rtol=1e-4)
        for y in (found.full_tensor(), wanted):
            y.sin().sum().backward()
        gradients = [x.grad.full_tensor() for x in given], [x.grad for x in plain]
        assert_close(*gradients, atol=1e-3, rtol=1e-4)


def main(store, rank, *checks):
    options = {"rank": int(rank), "world_size": 2, "timeout": timedelta(seconds=200)}
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), **options)
    for check in checks:
        globals()[check]()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
