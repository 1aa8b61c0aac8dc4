"""`Quantized.from_checkpoint`, on layers that each method's own library packed and dequantised."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import gemmsmith as gs

with safe_open(Path(__file__).parent / "checkpoint-layers.safetensors", "pt") as file:
    CONFIGS, KEYS = file.metadata(), file.keys()
    TENSORS = {key: file.get_tensor(key) for key in KEYS}


def layer(name):
    """Its tensors, its config, and its values."""
    own = {key.split(".")[1]: x.clone() for key, x in TENSORS.items() if key.startswith(f"{name}.")}
    return own, json.loads(CONFIGS[name]), own.pop("values").numpy()


def read(tensors, config):
    with gs.Handle(provider="reference"):
        return gs.Quantized.from_checkpoint(tensors, config).dequantize()


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_the_values_are_the_librarys(name):
    tensors, config, values = layer(name)
    assert_array_equal(read(tensors, config), values, strict=True)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_a_layer_multiplies(name):
    tensors, config, values = layer(name)
    weight = pickle.loads(pickle.dumps(gs.Quantized.from_checkpoint(tensors, config)))
    x = np.random.default_rng(0).standard_normal((3, values.shape[-2]), np.float32)
    assert_allclose(x @ gs.pack(weight), x @ values, atol=1e-5 * abs(x @ values).max())


def test_symmetric_codes_take_half_a_byte_and_no_zero_points():
    tensors, config, _ = layer("gptq-4--1")
    weight = gs.Quantized.from_checkpoint({k: x.numpy() for k, x in tensors.items()}, config)
    assert (weight.format, weight.block, weight.nbytes) == ("int4", (None, 1), 64 * 16 + 32 * 4)


@pytest.mark.parametrize(
    ("settings", "zeros"),
    [
        ({}, [1, 2, 0, 8, 0, 1, 4, 0]),
        ({"checkpoint_format": "gptq"}, [1, 2, 0, 8, 0, 1, 4, 0]),
        ({"checkpoint_format": "gptq_v2"}, [0, 1, 15, 7, 15, 0, 3, 15]),
        ({"format": "gptq_v2"}, [0, 1, 15, 7, 15, 0, 3, 15]),
    ],
)
def test_both_of_gptqs_zero_points(settings, zeros):
    words = np.array([[0xF30F7F10]], np.uint32).view(np.int32)
    tensors = {"qweight": np.zeros((1, 8), np.int32), "qzeros": words, "scales": -np.ones((1, 8))}
    assert_array_equal(read(tensors, {"quant_method": "gptq", "bits": 4, **settings}), [zeros] * 8)


@pytest.mark.parametrize(
    ("bits", "version", "offsets"),
    [
        (2, "0.9.0", [0x55555555]),
        (4, "7.3.4", [0x11111111]),
        (8, "2.2.0", [0x01010101]),
        (3, "5.8.0", [0x24924924, 0x92492492, 0x49249249]),
    ],
)
def test_gptqmodel_subtracts_from_whole_words_of_zero_points(bits, version, offsets):
    zeros = np.arange(32) // 2 % 2**bits
    number = sum(int(x) << bits * place for place, x in enumerate(zeros))
    words = np.frombuffer(number.to_bytes(4 * bits, "little"), "<u4") - np.uint32(offsets)
    tensors = {"qweight": np.zeros((bits, 32), np.int32), "qzeros": words.view("<i4")[None]}
    meta = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}
    config = {"quant_method": "gptq", "bits": bits, "meta": meta}
    assert_array_equal(read(tensors | {"scales": -np.ones((1, 32))}, config), [zeros] * 32)


def test_gptqmodel_7_subtracts_from_each_zero_point_of_3_bits():
    tensors, config, values = layer("gptq-3-32")
    assert_array_equal(read(tensors, config | {"meta": {"quantizer": "gptqmodel:7.0.0"}}), values)


def test_a_short_last_block_of_fp8():
    codes = np.ones((130, 200), ml_dtypes.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": np.array([[1.0, 2], [3, 4]], np.float32)}
    values = read(tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert values[127:129, 127:129].tolist() == [[1, 3], [2, 4]] and values[-1, -1] == 4


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gptq-4-32", {"quant_method": "GPTQ", "w_bit": 4, "q_group_size": 32}),
        ("gptq-8-32", {"method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"+:.*": {}}}),
        ("awq-gemm", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        ("awq-gemv", {"quantization_config": {"quant_method": "awq", "format": "gemv"}}),
        ("compressed-fp8", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("compressed-fp8-channels", {"quant_method": "fbgemm_fp8"}),
    ],
)
def test_other_spellings(name, config):
    tensors, _, values = layer(name)
    assert_array_equal(read(tensors, {"group_size": 32} | config), values)


def test_each_layer_finds_its_own_group_of_settings():
    names = "compressed-int4", "compressed-int8-packed", "compressed-fp8-channels"
    groups = {name: layer(name)[1]["config_groups"]["group_0"] for name in names}
    for tensors, _, values in map(layer, names):
        config = {"config_groups": groups, "format": "mixed-precision"}
        assert_array_equal(read(tensors, config), values)


def test_act_order_in_compressed_tensors():
    tensors, config, values = layer("compressed-int4")
    scales, groups = tensors["weight_scale"].T.numpy(), np.arange(64, dtype=np.int32) % 2
    wanted = values / scales.repeat(32, 0) * scales[groups]
    assert_array_equal(read(tensors | {"weight_g_idx": groups}, config), wanted)


def test_nvfp4s_scales_lose_their_signs():
    """Blackwell's tensor cores would drop them."""
    tensors, config, values = layer("compressed-nvfp4")
    tensors["weight_scale"].view(torch.uint8)[:, 1] |= 0x80
    values[16:32] *= -1
    loaded = gs.Quantized.from_checkpoint(tensors, config)
    scales = tensors["weight_scale"].T.float().numpy().astype(ml_dtypes.float8_e4m3fn)
    codes = values * 2 / scales.astype(np.float32).repeat(16, 0)

    def wrap(codes, scales):
        return gs.Quantized(codes, scales, format="nvfp4", block=(16, 1), global_scale=0.5)

    stored = object.__new__(gs.Quantized)
    stored.__setstate__(wrap(codes, abs(scales)).__getstate__() | {"scales": scales})
    for weight in (loaded, stored, wrap(codes, scales), gs.fuse(wrap).reference(codes, scales)):
        assert weight.scales.dtype == scales.dtype and (weight.scales > 0).all()
        assert_array_equal(weight.dequantize(), values)


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


@pytest.mark.parametrize(
    ("name", "change", "settings", "message"),
    [
        ("fp8", dict, {"quant_method": "bitsandbytes"}, "'bitsandbytes', but gemmsmith reads only"),
        ("gptq-4-32", dict, {"checkpoint_format": "marlin"}, "GPTQ's format is 'marlin'"),
        ("gptq-4-32", dict, {"bits": 5}, "`bits` is 5"),
        ("gptq-4-32", dict, {"bits": 8}, r"`qweight` has shape \(8, 32\), .* \(16, 32\)"),
        ("gptq-4-32", dict, {"group_size": 16}, r"`scales` has shape \(2, 32\)"),
        ("gptq-4-32", dict, {"group_size": 0}, "group size is 0"),
        ("gptq-4-32", changed("g_idx", lambda x: x - 1), {}, "from -1 to 0"),
        ("gptq-4-32", changed("qweight", lambda x: x.float()), {}, "`qweight` has dtype float32"),
        ("gptq-4-32-act-order", without("g_idx"), {}, "`g_idx` is missing"),
        ("awq-gemm", dict, {"version": "gemv_fast"}, "version is 'gemv_fast'"),
        ("awq-gemm", without("qzeros"), {}, "`qzeros` is missing"),
        ("awq-gemm", changed("qweight", lambda x: x[:0]), {}, "none empty"),
        ("compressed-int4", dict, {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("compressed-int4", dict, {"sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
        ("compressed-int4", changed("weight_shape", lambda x: x + 1), {}, "has shape"),
        ("compressed-int4-zeros", without("weight_zero_point"), {}, "`weight_zero_point` is"),
        ("fp8", changed("weight_scale_inv", lambda x: x.T), {}, r"needs \(4, 2\)"),
        ("mxfp4", changed("down_proj_scales", lambda x: x[:1]), {}, r"needs \(2, 8, 2\)"),
    ],
)
def test_an_error_names_its_cause(name, change, settings, message):
    tensors, config, _ = layer(name)
    with pytest.raises(TypeError if "dtype" in message else ValueError, match=message):
        gs.Quantized.from_checkpoint(change(tensors), config | settings)


def test_a_layer_that_no_pattern_matches_has_the_settings_of_its_class():
    weights = {"type": "int", "num_bits": 8, "strategy": "channel"}
    groups = {
        "group_0": {"targets": ["re:.*down_proj"], "weights": weights},
        "group_1": {"targets": ["Linear"], "weights": weights | {"symmetric": False}},
    }
    layer = {
        "weight": np.array([[5, 7]], np.int8),
        "weight_scale": np.array([[0.5]], np.float32),
        "weight_zero_point": np.array([[3]], np.int8),
    }
    found = gs.Quantized.from_checkpoint(layer, {"config_groups": groups})
    assert found.dequantize().tolist() == [[1], [2]]


def test_gptq_groups_that_are_all_zero_mean_no_act_order():
    layer = {
        "qweight": np.full((2, 8), 0x33333333, np.int32),
        "qzeros": np.zeros((2, 1), np.int32),
        "scales": np.float16([[1] * 8, [4] * 8]),
        "g_idx": np.zeros(16, np.int32),
    }
    found = gs.Quantized.from_checkpoint(layer, {"bits": 4, "group_size": 8, "desc_act": False})
    assert found.dequantize()[:, 0].tolist() == [2] * 8 + [8] * 8
