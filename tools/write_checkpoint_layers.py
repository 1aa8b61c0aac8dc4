"""Has each method's own library pack small layers, for tests/narrow/test_checkpoints.py.

    pip install --no-deps --target FOLDER auto-gptq autoawq compressed-tensors loguru accelerate
    PYTHONPATH=FOLDER python -m tools.write_checkpoint_layers

Each layer is stored with its config, and with the values that the library dequantises it to.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

FILE = Path(__file__).parents[1] / "tests" / "narrow" / "checkpoint-layers.safetensors"
INPUTS, OUTPUTS, GROUP = 64, 32, 32


def only(name):
    """A module, without running its packages' `__init__`, which want older transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:n]) for n in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return importlib.import_module(name)


def on_a_grid(bits, groups, is_symmetric=False, least_zero=0):
    """A layer whose weights are codes, less zero points, times scales; and those two."""
    counts = OUTPUTS, int(groups.max()) + 1
    scales = torch.randint(1, 5, counts) / 64
    zeros = torch.randint(least_zero, 2**bits, counts).float()
    if is_symmetric:
        zeros.fill_(2 ** (bits - 1))
    layer = nn.Linear(len(groups), OUTPUTS, bias=False)
    codes = torch.randint(2**bits, layer.weight.shape)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def gptq():
    kind = only("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    cases = [(bits, GROUP, False, False) for bits in (2, 3, 4, 8)]
    cases += [(4, -1, False, True), (4, GROUP, True, False), (4, 24, True, True)]
    for bits, size, is_shuffled, is_symmetric in cases:
        groups = torch.arange(INPUTS) // (size % (INPUTS + 1))
        groups = groups[torch.randperm(INPUTS)] if is_shuffled else groups
        layer, scales, zeros = on_a_grid(bits, groups, is_symmetric, least_zero=1)  # 0 spills
        packed = kind(bits, size, INPUTS, OUTPUTS, False, weight_dtype=torch.float32)
        packed.pack(layer, scales, zeros, groups.int())
        config = {"bits": bits, "group_size": size, "desc_act": is_shuffled, "sym": is_symmetric}
        name = f"gptq-{bits}-{size}" + "-act-order" * is_shuffled
        yield name, packed.state_dict(), config, packed(torch.eye(INPUTS))


def awq():
    layer, scales, zeros = on_a_grid(4, torch.arange(INPUTS) // GROUP)
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
    kind = only("awq.modules.linear.gemm").WQLinear_GEMM
    packed = kind.from_linear(layer, 4, GROUP, False, scales.T.contiguous(), zeros.T.contiguous())
    dequantize = only("awq.utils.packing_utils").dequantize_gemm
    values = dequantize(packed.qweight, packed.qzeros, packed.scales, 4, GROUP)
    yield "awq-gemm", packed.state_dict(), config | {"version": "gemm"}, values
    kind = only("awq.modules.linear.gemv").WQLinear_GEMV
    packed = kind.from_linear(layer, 4, GROUP, False, scales, zeros)
    yield "awq-gemv", packed.state_dict(), config | {"version": "GEMV"}, layer.weight.T


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    def floats(bits, strategy, **more):
        return {"type": "float", "num_bits": bits, "strategy": strategy, **more}

    in_groups, mx = {"strategy": "group", "group_size": GROUP}, {"scale_dtype": torch.uint8}
    cases = {
        "int4": ("pack", {"num_bits": 4, **in_groups}, (OUTPUTS, 2)),
        "int4-zeros": ("pack", {"num_bits": 4, "symmetric": False, **in_groups}, (OUTPUTS, 2)),
        "int3-zeros": ("pack", {"num_bits": 3, "symmetric": False, **in_groups}, (OUTPUTS, 2)),
        "int4-short": ("pack", {"num_bits": 4, "strategy": "channel"}, (OUTPUTS, 1)),
        "int8-packed": ("pack", {"num_bits": 8, **in_groups}, (OUTPUTS, 2)),
        "int8": ("int", {"num_bits": 8, "strategy": "channel"}, (OUTPUTS, 1)),
        "int8-zeros": ("int", {"num_bits": 8, "strategy": "tensor", "symmetric": False}, (1,)),
        "fp8": ("float", floats(8, "tensor"), (1,)),
        "fp8-channels": ("float", floats(8, "channel"), (OUTPUTS, 1)),
        "fp8-blocks": ("float", floats(8, "block", block_structure=[24, 48]), (2, 2)),
        "mxfp8": ("mxfp8", floats(8, "group", group_size=32, **mx), (OUTPUTS, 2)),
        "mxfp4": ("mxfp4-pack", floats(4, "group", group_size=32, **mx), (OUTPUTS, 2)),
        "nvfp4": ("nvfp4-pack", floats(4, "tensor_group", group_size=16), (OUTPUTS, 4)),
    }
    for name, (kind, weights, counts) in cases.items():
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        state = {"weight": torch.randn(OUTPUTS, 61 if "short" in name else INPUTS)}
        state["weight_scale"] = 2.0 ** torch.randint(-2, 1, counts) / (1 + 15 * ("8" in name))
        if "zeros" in name:
            state["weight_zero_point"] = torch.randint(-3, 0, counts, dtype=torch.int8)
        if name == "nvfp4":
            state["weight_global_scale"] = torch.tensor([2.0])
        compressor = BaseCompressor.get_value_from_registry(format := f"{kind}-quantized")
        state = compressor.compress(state, scheme)
        config = QuantizationConfig(config_groups={"group_0": scheme}, format=format)
        values = compressor.decompress(state, scheme)["weight"].T
        yield f"compressed-{name}", state, config.model_dump(mode="json"), values


def transformers():
    from transformers.integrations import finegrained_fp8, mxfp4

    codes, scales = torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn), torch.rand(4, 2)
    config = {"quant_method": "fp8", "weight_block_size": [8, 32]}
    for name, each in ("fp8", scales), ("fp8-exponents", (120 + 9 * scales).byte()):
        values = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, each, torch.float32)
        yield name, {"weight": codes, "weight_scale_inv": each}, config, values.T
    blocks = torch.randint(256, (2, 8, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 8, 2), dtype=torch.uint8)
    values = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    state = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    yield "mxfp4", state, {"quant_method": "mxfp4"}, values


def main():
    torch.manual_seed(0)
    tensors, configs = {}, {}
    with torch.no_grad():
        for name, state, config, values in (
            *transformers(),
            *compressed_tensors(),
            *gptq(),
            *awq(),
        ):
            own = {**state, "values": values.float()}
            tensors |= {f"{name}.{key}": x.contiguous().clone() for key, x in own.items()}
            configs[name] = json.dumps(config)
    save_file(tensors, FILE, configs)


if __name__ == "__main__":
    main()
