"""Weights that are laid out on a device once, and operands that wrap arrays which are there."""

import copy
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.interop.torch import shortcuts
from gemmsmith.interop.torch.eager import shortcut_of
from gemmsmith.interop.torch.gpu import TORCH
from gemmsmith.interop.torch.tensors import to_array
from gemmsmith.operands.gpu.arrays import DeviceArray
from tests.support import assert_identical, normal, our_modules_in, slow, whole_numbers

HALF = np.float16
BLOCKS = {"int8": (None, 1), "uint4": (16, 1), "mxfp4": (32, 1), "nvfp4": (16, 1)}


def host(x):
    return to_array(x.cpu()) if isinstance(x, torch.Tensor) else np.asarray(x)


def quantized(format, *shape):
    with gs.Handle(device="cpu"):
        return gs.quantize(normal(*shape), format, block=BLOCKS[format])


def values_of(weight):
    with gs.Handle(device="cpu"):
        return np.asarray(weight)


@pytest.fixture
def uploads(device, monkeypatch):
    """The sizes of the arrays that calls copy to the device."""
    sizes, upload = [], DeviceArray.upload
    monkeypatch.setattr(DeviceArray, "upload", lambda x, y: (sizes.append(y.size), upload(x, y)))
    return sizes


def test_a_packed_weight_is_copied_once(device, resident, uploads):
    x, w = whole_numbers(5, 70, dtype=HALF), whole_numbers(70, 9, dtype=HALF)
    there, packed = resident(x), gs.pack(w).to(device.name)
    uploads.clear()
    found = gs.matmul(there, packed)
    assert type(found) is DeviceArray and not uploads
    assert_identical(host(found), x @ w)
    assert (gs.pack(w).device, packed.device) == ("cpu", device.name)
    assert_identical(gs.matmul(x, packed), x @ w)  # of the other operand's kind
    assert torch.equal(gs.matmul(torch.from_numpy(x), packed), torch.from_numpy(x @ w))
    assert_identical(host(packed.unpack()), w)


def test_the_layout(device):
    packed = gs.pack(whole_numbers(2, 70, 9, dtype=HALF)).to(device.name)._content
    assert (packed.strides, packed.address % 128) == ((9 * 256, 2, 256), 0)
    values = whole_numbers(33, 5, dtype=np.uint8) * 5
    weight = gs.Quantized(
        values, normal(5, 3).T, values[:3].copy(order="F"), format="uint4", block=(16, 1)
    )
    codes, scales, zeros, _ = weight.to(device.name)._parts
    assert (codes.strides, scales.strides, zeros.strides) == ((1, 128), (32, 4), (16, 1))
    pairs = np.asarray(codes)
    assert_identical(pairs & 15, values[::2])
    assert_identical(pairs[:16] >> 4, values[1::2])


def test_moving_to_where_it_is_copies_nothing(device):
    packed, weight = (
        gs.pack(normal(6, 4)).to(device.name),
        quantized("uint4", 33, 5).to(device.name),
    )
    assert packed.to(device.name)._content.address == packed._content.address
    assert weight.to(device.name)._parts.codes.address == weight._parts.codes.address
    assert packed.T.to(device.name)._content.strides == (4, 128)


@pytest.mark.parametrize("format", ["uint4", *slow("nvfp4", "int8", "mxfp4")])
def test_a_quantised_weight(device, resident, uploads, format):
    x, original = whole_numbers(3, 41), quantized(format, 41, 6)
    weight, wanted, there = original.to(device.name), values_of(original), resident(x)
    uploads.clear()
    np.testing.assert_allclose(host(gs.matmul(there, weight)), x @ wanted, atol=1e-4)
    assert not uploads
    assert_identical(host(weight.T.dequantize()), wanted.T)
    for name in ("values", "scales"):
        assert_identical(host(getattr(weight, name)), getattr(original, name))
    assert weight.global_scale == original.global_scale
    assert_identical(values_of(weight), wanted)


def test_views_of_a_stack_share_its_memory(device, resident):
    x, w, original = whole_numbers(3, 20), whole_numbers(3, 20, 6), quantized("uint4", 3, 20, 6)
    packed, there = gs.pack(w).to(device.name), resident(x)
    assert packed[2]._content.owner is packed._content.owner and packed[1:].shape == (2, 20, 6)
    assert_identical(host(gs.matmul(there, packed[-1])), x @ w[2])
    assert_identical(host(gs.matmul(packed.mT[1], there.T)), (x @ w[1]).T)
    assert_identical(host(packed[1, 2:4]), w[1, 2:4])
    assert [one.device for one in packed] == [device.name] * 3
    for weight in (original.to(device.name), gs.pack(original).to(device.name)):
        assert weight[1].device == device.name
        assert_identical(host(weight[1].dequantize()), values_of(original)[1])


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_loads_on_the_cpu(device, protocol):
    w, original = normal(2, 21, 6), quantized("uint4", 2, 21, 6)
    for first in (gs.pack(w), gs.pack_filter(w), original, gs.pack(original)):
        moved = first.to(device.name)
        stored = pickle.dumps(moved, protocol)
        loaded = pickle.loads(stored)
        assert (type(loaded), loaded.device) == (type(first), "cpu")
        assert our_modules_in(stored) == {"gemmsmith"}
        assert copy.copy(moved).device == copy.deepcopy(moved).device == device.name
        for same in (loaded, moved.to(torch.device("cpu")), copy.deepcopy(moved).to("cpu")):
            assert_identical(values_of(same), values_of(first))
    with gs.Handle(device="cpu"):
        x = normal(3, 21)
        np.testing.assert_allclose(x @ loaded, x @ np.asarray(original), atol=1e-5)


@pytest.mark.parametrize("groups", [1, *slow(4)])
def test_a_packed_filter(device, resident, uploads, groups):
    x, w = whole_numbers(1, 5, 4, dtype=HALF).mT, whole_numbers(4, 4 // groups, 3, dtype=HALF)
    with gs.Handle(device="cpu"):
        wanted = gs.conv(x, w, groups=groups)
    packed = gs.pack_filter(w, groups=groups).to(device.name)
    images = resident(x), resident(x.copy())
    uploads.clear()
    for image in images:
        assert_identical(host(gs.conv(image, packed, groups=groups)), wanted)
    assert not uploads and packed.device == device.name


@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_packed_weight_is_never_split_unasked(is_quantised):
    w = quantized("int8", 1 << 16, 16) if is_quantised else np.ones((1 << 16, 16), HALF)
    fused, x = gs.fuse(lambda x, w: x @ w), np.ones((8, 1 << 16), HALF)
    with gs.Handle(device="cuda-sim"):
        assert len(fused.plan(x, w).launches) > 1
        assert len(fused.plan(x, gs.pack(w).to("cuda-sim")).launches) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float16", "float32", "float64", "int8", "uint4"])
def test_one_row_has_the_bits_that_it_has_among_many(device, kind):
    w = quantized(kind, 384, 24) if kind in BLOCKS else normal(384, 24, dtype=kind)
    x, packed = normal(70, 384, dtype=HALF if kind in BLOCKS else kind), gs.pack(w).to(device.name)
    found = [gs.matmul(rows, packed, out_dtype=np.result_type(x, "f4")) for rows in (x[:1], x)]
    assert_identical(found[0], found[1][:1])


def test_wrapping_copies_nothing(resident, uploads):
    codes = whole_numbers(5, 32).astype(ml_dtypes.float8_e4m3fn)
    scales, w = np.float32([1, 2, 4, 8, 16]), whole_numbers(32, 8, dtype=HALF)
    values, factors, other = resident(codes), resident(scales), resident(w)
    uploads.clear()
    x = gs.Quantized(values, factors, format="float8_e4m3fn", block=(1, None))
    assert x.values.address == values.address and x.device == str(values.device)
    wanted = codes.astype(np.float32) * scales[:, None] @ w
    assert_identical(host(gs.matmul(x, other)), wanted.astype(HALF))
    assert not uploads
    with pytest.raises(ValueError, match="one device"):
        gs.Quantized(values, scales, format="float8_e4m3fn", block=(1, None))


def test_wrapping_converts_and_checks_other_values(resident):
    values, options = whole_numbers(6, 4), {"format": "int4", "block": (None, None)}
    weight = gs.Quantized(resident(values), 2, **options)
    assert weight.device != "cpu" and weight.nbytes == 12 + 8
    assert_identical(host(weight.dequantize()), 2 * values)
    with pytest.raises(ValueError, match="cannot hold"):
        gs.Quantized(resident(values * 9), 2, **options)


@pytest.mark.slow
def test_planes_on_a_device(resident):
    real, imag = whole_numbers(4, 6), whole_numbers(4, 6, seed=1)
    z, whole = gs.Planar(resident(real), resident(imag)), real + 1j * imag
    found = gs.matmul(z, z.conj().T)
    assert type(found) is gs.Planar and found.device == z.device != "cpu"
    assert_identical(np.asarray(found), whole @ whole.conj().T)
    assert_identical(host(z.conj()[1:].imag), -imag[1:])
    assert gs.matmul(z[::-1], z.conj().T, out=found) is found
    assert_identical(np.asarray(pickle.loads(pickle.dumps(found))), whole[::-1] @ whole.conj().T)
    with pytest.raises(ValueError, match="one device"):
        gs.Planar(resident(real), imag)


def test_refusals():
    packed = gs.pack(normal(4, 4))
    with pytest.raises(ValueError, match="choose 'cpu', 'cuda'"):
        packed.to("tpu")
    with pytest.raises(TypeError, match="device must be"):
        packed.to(0)
    with pytest.raises(ValueError, match="one device, not cpu and cuda-sim"):
        gs.matmul(normal(4, 4), packed.to("cuda-sim"))
    with pytest.raises(TypeError, match="only integers and slices"):
        packed.to("cuda-sim").unpack()[[0, 1]]


def test_empty_weights(device):
    for shape in [(0, 3), (3, 0)]:
        packed = gs.pack(np.ones(shape, HALF)).to(device.name)
        assert_identical(
            gs.matmul(np.ones((2, shape[0]), HALF), packed), np.zeros((2, shape[1]), HALF)
        )


def tensor_on(device, values):
    return torch.from_numpy(values).to("cpu" if device.name == "cuda-sim" else device.name)


@pytest.mark.parametrize("way", ["eager", *slow("operator", "compiled")])
@pytest.mark.parametrize("is_quantised", [True, *slow(False)])
def test_gradients_reach_the_other_operand(device, is_quantised, way):
    original = quantized("uint4", 20, 6) if is_quantised else gs.pack(whole_numbers(20, 6))
    weight, wanted = original.to(device.name), tensor_on(device, values_of(original))
    x, layer = tensor_on(device, whole_numbers(3, 20)), gs.fuse(lambda x, w: (x @ w).relu())

    def run(x):
        return layer(x, weight)

    if way == "operator":
        run = torch.fx.experimental.proxy_tensor.make_fx(run)(x)
        assert "gemmsmith.fused" in run.code and ('"packed"' in run.code) != is_quantised
    elif way == "compiled":
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    found, exact = run(x.requires_grad_()), (x @ wanted).relu()
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, exact)))


def test_a_shortcut_takes_a_weights_addresses():
    x, buffers = torch.ones(2, 32), []
    one, other = (quantized("nvfp4", 32, 4).to("cuda-sim") for _ in range(2))
    assert shortcuts.describe((x, one), buffers) == shortcuts.describe((x, other), [])
    assert buffers[:3] == [x.data_ptr(), one._parts.codes.address, one._parts.scales.address]
    assert shortcuts.describe((x, one), []) != shortcuts.describe((x, one.T), [])
    assert shortcuts.describe((x, one.dequantize()), []) is None


def test_a_view_of_pytorchs_memory_is_shown_as_a_tensor():
    owner = torch.arange(40, dtype=torch.int16).view(torch.uint8)
    layout = (3, 4), (2, 16), np.dtype(np.int16)
    array = DeviceArray(None, owner.data_ptr() + 4, *layout, 0, owner, TORCH)
    assert torch.equal(TORCH.shown(array[1:]), torch.arange(40).short().view(5, 8).T[3:5, :4])
    assert TORCH.shown(replace(array, shape=(0, 4))).shape == (0, 4)


def on_gpu(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed)).to("cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int8", "uint4"])
def test_a_rows_bits_do_not_depend_on_the_batch(format):
    w = gs.pack(quantized(format, 4096, 520) if format else on_gpu(4096, 520)).to("cuda")
    x = on_gpu(1500, 4096)
    wanted = gs.matmul(x, w)
    for rows in (1, 7, 16, 65, 300):
        assert torch.equal(gs.matmul(x[:rows], w), wanted[:rows])


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "uint4", "nvfp4"])
def test_a_weight_in_a_graph_and_on_other_streams(format):
    original = quantized(format, 512, 264) if format else gs.pack(on_gpu(512, 264).cpu())
    before, x = torch.cuda.memory_allocated(), on_gpu(24, 512)
    weight, layer = original.to(torch.device("cuda")), gs.fuse(lambda x, w: gs.relu(x @ w))
    assert torch.cuda.memory_allocated() - before >= 512 * 264 // 2
    wanted = layer(x.cpu(), original).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [layer(x, weight), layer(x, weight), layer(x, w=weight)]
    graph.replay()
    for found in captured:
        assert (found.float() - wanted).norm() < 1e-2 * wanted.norm()
    assert shortcut_of(layer, (x, weight))
    x.mul_(2), graph.replay(), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(layer(x, weight), captured[0])


@pytest.mark.gpu
def test_tensors_are_wrapped_where_they_are():
    codes = torch.randint(-3, 4, (40, 256), device="cuda").to(torch.float8_e4m3fn)
    scales, options = torch.full((40, 1), 2.0, device="cuda"), {"format": "float8_e4m3fn"}
    x = gs.Quantized(codes, scales, block=(1, None), **options)
    assert x.values.data_ptr() == codes.data_ptr() and x.device == "cuda:0"
    weight = x.T.to("cuda")
    gs.matmul(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gs.matmul(x, weight)
    scales.fill_(3), graph.replay()
    assert torch.equal(found, 6 * codes.float() @ codes.float().T)
    z = gs.Planar(codes.float(), codes.float())
    assert torch.equal(gs.matmul(z, z.T).imag, found / 3)


def normalised(x, w):
    z = gs.matmul(x, w, out_dtype=np.float32)
    return z / z.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "shape", "w"),
    [
        (np.matmul, (512,), gs.pack(np.ones((512, 32), "c8"))),
        (
            lambda x, w: x.astype(HALF) @ w.astype(HALF),
            (4096,),
            gs.pack(np.ones((4096, 256), "f4")),
        ),
        (gs.conv, (512, 7, 7), gs.pack_filter(np.ones((64, 512, 1, 1), "f4"))),
        (normalised, (64,), gs.pack(np.ones((64, 256), "f4"))),
        (normalised, (4096,), gs.pack(np.ones((4096, 512), "f4"))),
    ],
    ids=["complex", "converted", "filter", "whole rows", "deep rows"],
)
def test_the_batch_does_not_change_how_a_packed_product_is_summed(function, shape, w):
    def sums(rows):
        plan = gs.fuse(function).plan(np.empty((rows, *shape), "f4"), w, target="sm_90")
        configs = [x.kernel.config for x in plan.launches if hasattr(x.kernel.config, "tiling")]
        return [
            (x.order.slice_depth, x.order.run_columns, x.problem.reduces and x.tiling.columns)
            for x in configs
        ]

    assert sums(1) and sums(1) == sums(64) == sums(1024) == sums(8192)
