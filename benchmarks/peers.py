"""Turns a function into a contender, set up as a skilled user of its library would.

A library is imported only when its contender is prepared. So a function that needs PyTorch, JAX
or faiss is given that module as its first argument, ahead of the operands.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.data import Array
from benchmarks.row import Contender, Function, Inputs
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.limits import FEATURES
from gemmsmith.cli.timing import Entry
from gemmsmith.platforms import usable_cores

CORES = usable_cores()
DISTRIBUTIONS = {
    "numpy": "numpy",
    "torch": "torch",
    "torch.compile": "torch",
    "jax": "jax",
    "onnxruntime": "onnxruntime",
    "faiss": "faiss-cpu",
    "scikit-learn": "scikit-learn",
    "numba": "numba",
}
NAMES = list(DISTRIBUTIONS)


def numpy(function: Function, variant: str = "") -> Contender:
    def prepare(inputs: Inputs) -> Entry:
        return Entry(partial(function, *inputs.arrays.values()))

    return Contender("numpy", prepare, variant)


def torch_eager(function: Function, variant: str = "") -> Contender:
    def prepare(inputs: Inputs) -> Entry:
        torch = import_torch()
        tensors = map(to_torch, inputs.arrays.values())
        return Entry(partial(function, torch, *tensors), torch.inference_mode)

    return Contender("torch", prepare, variant)


def torch_compile(function: Function, variant: str = "", *, autotune: bool = False) -> Contender:
    """With `autotune`, Inductor may generate the product itself and fuse the epilogue into it."""

    def prepare(inputs: Inputs) -> Entry:
        torch = import_torch()
        from torch._dynamo import config as dynamo
        from torch._inductor import config as inductor

        tensors = {name: to_torch(x) for name, x in inputs.arrays.items()}
        frozen = {name: tensors.pop(name) for name in inputs.constant}
        order = list(inputs.arrays)

        class Layer(torch.nn.Module):
            """Inductor freezes and prepacks only the parameters of a module."""

            def __init__(self) -> None:
                super().__init__()
                for name, tensor in frozen.items():
                    setattr(self, name, torch.nn.Parameter(tensor, requires_grad=False))

            def forward(self, **given: Any) -> Any:
                operands = [given[name] if name in given else getattr(self, name) for name in order]
                return function(torch, *operands)

        mode = "max-autotune" if autotune else None
        compiled = partial(torch.compile, fullgraph=True, dynamic=False, mode=mode)
        if frozen:
            call = partial(compiled(Layer()), **tensors)
        else:
            call = partial(compiled(function), torch, *tensors.values())
        with (
            torch.inference_mode(),
            warnings.catch_warnings(action="ignore", category=UserWarning),  # Inductor's own
            dynamo.patch(recompile_limit=256),  # rows share functions, and each shape is a compile
            inductor.patch(
                freezing=bool(frozen),
                autotune_num_choices_displayed=0,
                max_autotune_report_choices_stats=False,
            ),
        ):
            call()
        return Entry(call, torch.inference_mode)

    return Contender("torch.compile", prepare, variant)


def import_torch() -> Any:
    import torch

    torch.set_num_threads(CORES)
    return torch


def to_torch(x: Array) -> Any:
    """`torch.from_numpy` knows nothing of ml_dtypes, but the two name their types alike."""
    torch = import_torch()
    if is_builtin(x):
        return torch.from_numpy(x)
    return torch.from_numpy(x.view(f"u{x.itemsize}")).view(getattr(torch, x.dtype.name))


def to_numpy(result: Any) -> Array:
    if str(getattr(result, "dtype", None)) == "torch.bfloat16":
        return result.float().numpy().astype(ml_dtypes.bfloat16)
    return np.asarray(result)


def is_builtin(x: Array) -> bool:
    return x.dtype.type.__module__ == "numpy"


def jax_jit(function: Function, variant: str = "") -> Contender:
    def prepare(inputs: Inputs) -> Entry:
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", any(x.itemsize == 8 for x in inputs.arrays.values()))
        arrays = [jax.device_put(x) for x in inputs.arrays.values()]
        compiled = jax.jit(partial(function, jax))
        if isinstance(compiled(*arrays), jax.Array):
            return Entry(lambda: compiled(*arrays).block_until_ready())
        return Entry(lambda: jax.block_until_ready(compiled(*arrays)))

    return Contender("jax", prepare, variant)


def onnx_runtime(nodes: str, variant: str = "") -> Contender:
    """`nodes` is in ONNX's text syntax. It names the operands, and its last node gives the results.

    Constant operands become initializers, which ONNX Runtime prepacks.
    """

    def prepare(inputs: Inputs) -> Entry:
        import onnx
        import onnxruntime

        header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} row () => () {{ {nodes} }}")
        graph, feed = model.graph, {}
        typed = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        for name, x in inputs.arrays.items():
            if name in inputs.constant:
                graph.initializer.append(onnx.numpy_helper.from_array(x, name))
            else:
                element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, x.shape))
                feed[name] = x if is_builtin(x) else typed(x.view(f"u{x.itemsize}"), element)
        results = list(graph.node[-1].output)
        graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = CORES
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return Entry(partial(session.run, results, feed))

    return Contender("onnxruntime", prepare, variant)


def faiss(function: Function, variant: str = "") -> Contender:
    def prepare(inputs: Inputs) -> Entry:
        import faiss

        return Entry(partial(function, faiss, *inputs.arrays.values()))

    return Contender("faiss", prepare, variant)


def numba(define: Callable[[Function], Function], *, parallel: bool) -> Contender:
    """`define(prange)` gives the function to compile."""

    def prepare(inputs: Inputs) -> Entry:
        import numba

        compiled = numba.njit(define(numba.prange), parallel=parallel)
        return Entry(partial(compiled, *inputs.arrays.values()))

    return Contender("numba", prepare, "parallel" if parallel else "")


def scikit_learn(fit: Callable[..., Callable[[], Any]], variant: str = "") -> Contender:
    """`fit(*operands)` sets up an estimator, and returns the call to time."""

    def prepare(inputs: Inputs) -> Entry:
        import sklearn

        unchecked = partial(sklearn.config_context, assume_finite=True)
        return Entry(fit(*inputs.arrays.values()), unchecked)

    return Contender("scikit-learn", prepare, variant)


def with_constants(convert: Callable[..., dict[str, Array]], contender: Contender) -> Contender:
    """The same contender, its constants replaced ahead by those of `convert(*constants)`."""

    def prepare(inputs: Inputs) -> Entry:
        varying = {name: x for name, x in inputs.arrays.items() if name not in inputs.constant}
        converted = convert(*(inputs.arrays[name] for name in inputs.constant))
        stored = {name: aligned(x) for name, x in converted.items()}
        return contender.prepare(Inputs({**varying, **stored}, list(stored)))

    return contender._replace(prepare=prepare)


def only_with(features: set[str], *contenders: Contender) -> tuple[Contender, ...]:
    """Contenders that crawl or go wrong on a CPU with none of these features, by LLVM's names."""
    return contenders if features & FEATURES else ()


def with_transposed_weights(contender: Contender) -> Contender:
    """The same contender, its constants stored column by column as `nn.Linear` keeps them."""

    def prepare(inputs: Inputs) -> Entry:
        stored = {name: aligned(inputs.arrays[name].T).T for name in inputs.constant}
        return contender.prepare(Inputs({**inputs.arrays, **stored}, inputs.constant))

    variant = ", ".join(filter(None, [contender.variant, "transposed weights"]))
    return Contender(contender.library, prepare, variant)
