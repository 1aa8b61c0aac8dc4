"""Holds each traced function to PyTorch's own, on the samples that PyTorch tests itself with.

The tests take a seeded few. This takes all of them, in every dtype and spelling, and with
`--kernels` compiles each one too:

    python -m tests.interop.samples [--kernels] [NAME ...]
"""

import argparse
import contextlib
import random
import re
import warnings
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs
from gemmsmith.graph.operations import OPERATIONS

NAMES = {
    *("matmul", "mm", "bmm", "mv", "dot", "addmm", "outer", "__rmatmul__"),
    *("addmv", "baddbmm", "einsum", "tensordot", "inner"),
    *("addbmm", "addr", "linalg.multi_dot", "linalg.vecdot", "nn.functional.bilinear", "zero_"),
    *("add", "sub", "mul", "div", "true_divide", "floor_divide", "remainder", "fmod", "pow"),
    *("__radd__", "__rsub__", "__rmul__", "__rdiv__", "__rmod__", "__rpow__"),
    *("neg", "positive", "abs", "sign", "copysign", "square", "reciprocal", "sqrt", "rsqrt"),
    *("hypot", "conj", "real", "imag", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("logaddexp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
    *("asinh", "acosh", "atanh", "deg2rad", "rad2deg", "floor", "ceil", "trunc", "round"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "signbit"),
    *(f"{kind}_{x}" for kind in ("logical", "bitwise") for x in ("and", "or", "xor", "not")),
    *("bitwise_left_shift", "bitwise_right_shift", "__rand__", "__ror__", "__rxor__"),
    *("where", "clamp", "masked_fill", "maximum", "minimum", "fmax", "fmin", "heaviside"),
    *("sigmoid", "erf", "softmax", "log_softmax", "logsumexp", "topk", "gather", "cumsum"),
    *("cumprod", "cummax", "cummin", "logcumsumexp"),
    *("sum", "prod", "mean", "var", "std", "max", "min", "amax", "amin", "argmax", "argmin"),
    *("any", "all", "view", "reshape", "flatten", "t", "transpose", "permute", "squeeze"),
    *("unsqueeze", "expand", "chunk", "clone", "contiguous", "T", "mT", "H", "mH", "__getitem__"),
    *("to", "float", "double", "half", "bfloat16", "long", "int", "bool"),
    *("zeros_like", "ones_like", "view_as", "reshape_as", "expand_as", "repeat_interleave"),
    *("split", "split_with_sizes", "unbind", "unflatten", "movedim"),
    *("cat", "stack", "hstack", "vstack", "column_stack", "flip", "roll", "tile", "repeat"),
    *("tril", "triu", "diag", "diagonal", "full_like", "new_zeros", "new_ones", "new_full", "fill"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_put", "take_along_dim"),
    *("scatter", "scatter_add", "cdist", "linalg.vector_norm", "select", "narrow", "ravel"),
    *("broadcast_to", "clamp_min", "clamp_max", "addcmul", "addcdiv", "lerp", "nan_to_num"),
    *("kron", "trace", "linalg.matrix_power", "diag_embed", "block_diag", "diff", "tensor_split"),
    *("meshgrid", "var_mean", "std_mean", "aminmax", "count_nonzero", "broadcast_tensors", "rsub"),
    *("vdot", "take", "xlogy", "short", "char", "byte"),
    *("complex", "polar", "view_as_complex", "view_as_real"),
    *(
        f"nn.functional.{name}"
        for name in (
            *("linear", "conv1d", "conv2d", "conv3d", "layer_norm", "batch_norm", "dropout"),
            *("relu", "relu6", "leaky_relu", "hardtanh", "gelu", "silu", "hardswish", "softplus"),
            *(
                "rms_norm",
                "normalize",
                "pad",
                "embedding",
                "pairwise_distance",
                "cosine_similarity",
            ),
            *(
                "threshold",
                "hardshrink",
                "softshrink",
                "softmin",
                "tanhshrink",
                "kl_div",
            ),
            *("glu", "elu", "celu", "selu", "logsigmoid", "hardsigmoid", "prelu"),
            *("group_norm", "mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"),
            "binary_cross_entropy_with_logits",
        )
    ),
}
NAMES.update(
    spelling.replace("F.", "nn.functional.")
    for operation in OPERATIONS.values()
    for spelling in operation.torch.split()
)
_OTHER_VARIANTS = ("decimals", "decomposed", "complex", "without_cudnn", "re", "circular")
OPERATORS = [
    op for op in op_db if op.name in NAMES and not op.variant_test_name.startswith(_OTHER_VARIANTS)
]
DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
]
NARROW = (torch.float16, torch.bfloat16)

_REFUSALS = re.compile(
    "of complex values|in training|indexing with (a mask|True)|memory_format|a conversion to torch"
    "|to a Python number|`max_norm`|argument 'reduce'"
    "|negative power|array of counts|`p` below 1|booleans or narrow integers"
    "|'(decimals|device|requires_grad|layout)'|ufunc 'logaddexp' not supported"
)
"""What the manual says is not traced. Any other refusal is a failure."""


def spellings(op):
    """The function, and each other way to write it."""
    if op.name.startswith("__"):  # the entry has the tensor's own method, which takes no other type
        method = op.name.replace("rdiv", "rtruediv")
        return {"function": lambda x, *args: getattr(x, method)(*args)}
    found = {"function": op.op}
    if op.name == "nn.functional.dropout":  # its own entry seeds the generator
        return {"function": torch.nn.functional.dropout}
    for each in (op, *op.aliases):
        found[each.name] = each.op
        for variant in (each.method_variant, each.inplace_variant):
            name = getattr(variant, "__name__", "")
            if getattr(torch.Tensor, name, None) is variant is not None:
                found[f".{name}"] = partial(_as_method, name)
    found["operator"] = op.operator_variant
    if op.inplace_operator_variant:
        found["operator="] = partial(_on_a_copy, op.inplace_operator_variant)
    del found[op.name]
    return {name: function for name, function in found.items() if function}


def _as_method(name, x, *args, **kwargs):
    is_in_place = name.endswith("_") and not name.endswith("__")
    if name in ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"):
        name = name[:-1]  # a trace cannot change a shape in place
    return getattr(x.clone() if is_in_place else x, name)(*args, **kwargs)


def _on_a_copy(function, x, *args):
    return function(x.clone(), *args)


def samples(op, dtype, special):
    """The `special` ones have NaN, infinities, extremes, odd strides and mixed dtypes too."""
    torch.manual_seed(0)
    source = (special and op.reference_inputs_func) or op.sample_inputs_func
    found = [((x.input, *x.args), x.kwargs) for x in source(op, "cpu", dtype, False)]
    return [x for x in found if _tensors(x) and all(map(_is_supported, _tensors(x)))]


def extremes(op, dtype):
    """Of the special samples, only those of NaN and infinities. They take little time to make."""
    if isinstance(op, core.BinaryUfuncInfo):
        source = core.generate_elementwise_binary_extremal_value_tensors
    elif isinstance(op, core.UnaryUfuncInfo):
        source = core.generate_elementwise_unary_extremal_value_tensors
    else:
        return []
    return [((x.input, *x.args), x.kwargs) for x in source(op, device="cpu", dtype=dtype)]


def _is_supported(x):
    return x.dtype in (*DTYPES, torch.complex128) and x.layout == torch.strided


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def traced(function, args, kwargs, kernels):
    fused = gs.fuse(lambda args, kwargs: function(*args, **kwargs))
    return (fused if kernels else fused.reference)(args, kwargs)


def compare(op, function, args, kwargs, kernels=False):
    """Gives whether there were values to compare."""
    given = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    try:
        wanted = function(*given[0], **given[1])
    except (RuntimeError, TypeError, AttributeError, ValueError, IndexError, OverflowError):
        return False  # a spelling that does not take this sample
    if wanted is NotImplemented or not all(map(_is_supported, _tensors(wanted))):
        return False
    try:
        found = traced(function, args, kwargs, kernels)
    except TypeError as error:
        if _REFUSALS.search(str(error).partition("\n")[0]):
            return False
        raise
    if op.name == "topk":  # PyTorch leaves the order of ties open
        x, dim = args[0], (args[2:3] or [kwargs.get("dim", -1)])[0]
        assert_close(x.gather(dim, found[1]), found[0])
        found, wanted = (each[0].sort(dim).values for each in (found, wanted))
    if re.fullmatch("(__r|r)?(add|sub|mul|square)(__)?", op.name) and wanted.is_complex():
        # Where a complex product overflows, which part is NaN depends on the instructions.
        found = torch.where(wanted.isfinite() | found.isfinite(), found, wanted)
    if _is_product(op) and wanted.dtype in (torch.int8, torch.uint8):
        found = found.to(wanted.dtype)  # ours is exact, where PyTorch's wraps
    try:
        assert_close(found, wanted)
    except AssertionError:
        if not any(x.dtype in NARROW for x in _tensors((args, wanted))):
            raise
        _compare_with_wide(function, args, kwargs, found, wanted)
    return True


def _is_product(op):
    return bool(re.search("mm$|mv$|dot$|matmul|linear$|conv|einsum|inner", op.name))


def _compare_with_wide(function, args, kwargs, found, wanted):
    """Narrow floats are carried in float32, so each value may be the more accurate one."""
    args = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype in NARROW else x, args)
    for ours, theirs, wide in zip(
        *map(_tensors, (found, wanted, function(*args, **kwargs))), strict=True
    ):
        is_theirs = torch.isclose(ours, theirs, *_tolerances(theirs.dtype), equal_nan=True)
        assert_close(ours, torch.where(is_theirs, theirs, wide.to(theirs.dtype)))


def _tolerances(dtype):
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0, 0
    return {torch.float16: (1e-3, 1e-5), torch.bfloat16: (8e-3, 1e-5)}.get(dtype) or (
        (1e-9, 1e-9) if dtype in (torch.float64, torch.complex128) else (2e-5, 2e-4)
    )


def assert_close(found, wanted):
    for ours, theirs in zip(*(_results(x) for x in (found, wanted)), strict=True):
        rtol, atol = _tolerances(theirs.dtype)
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def _results(x):
    return list(x) if isinstance(x, tuple | list) else [x]


def compare_gradients(op, args, kwargs, kernels=False):
    def gradients(run):
        leaves = tree_map_only(torch.Tensor, _as_leaf, args)
        if op.name == "nn.functional.batch_norm":
            leaves = (leaves[0], *args[1:3], *leaves[3:])  # its statistics take none
        results = [x for x in _results(run(leaves)) if x.requires_grad]
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in results]
        inputs = [x for x in _tensors(leaves) if x.requires_grad]
        return results and torch.autograd.grad(results, inputs, weights, materialize_grads=True)

    function = spellings(op)["function"]
    if compare(op, function, args, kwargs, kernels):
        with gs.Handle(provider="native" if kernels else "reference"):
            found = gradients(lambda leaves: traced(function, leaves, kwargs, True))
        assert_close(found, gradients(lambda leaves: function(*leaves, **kwargs)))


def _as_leaf(x):
    return x.detach().clone().requires_grad_(x.is_floating_point() or x.is_complex())


def check_errors(op):
    """Where PyTorch raises an error, so must a trace."""
    for error in op.error_inputs_func(op, "cpu") if op.error_inputs_func else ():
        sample = error.sample_input
        args = (sample.input, *sample.args)
        if not isinstance(sample.input, torch.Tensor) or _is_extension(op, args, error):
            continue
        with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError, OverflowError):
            traced(op.op, args, sample.kwargs, False)
            raise AssertionError(f"no error for {sample.summary()}: {error.error_regex}")


def _is_extension(op, args, error):
    """Products take any two dtypes, and a Python number goes wherever a tensor does."""
    mixes_dtypes = len({x.dtype for x in _tensors(args)}) > 1
    has_number = any(isinstance(x, int | float) for x in args[1:2]) and not error.error_regex
    return (_is_product(op) and mixes_dtypes) or has_number


def checks(op, kernels, share):
    """Each check of an operator, with its description. A `share` of them is picked at random."""
    rng = random.Random(op.full_name)
    yield "errors", partial(check_errors, op)
    for dtype in filter(op.supported_dtypes("cpu").__contains__, DTYPES):
        ordinary = samples(op, dtype, special=False)
        for spelling, function in spellings(op).items():
            is_first = spelling == "function"
            for args, kwargs in samples(op, dtype, special=True) if is_first else ordinary:
                if rng.random() < share:
                    check = partial(compare, op, function, args, kwargs, kernels)
                    yield f"{spelling} of {_summary(args, kwargs)}", check
        if dtype in (torch.float64, torch.complex64) and op.supports_autograd:
            for args, kwargs in ordinary:
                if rng.random() < share:
                    check = partial(compare_gradients, op, args, kwargs, kernels)
                    yield f"gradient of {_summary(args, kwargs)}", check


def _summary(args, kwargs):
    return tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of PyTorch's entries (all)")
    parser.add_argument("--kernels", action="store_true", help="and not only the reference")
    parser.add_argument("--share", type=float, default=1.0, help="of the samples to take (1)")
    options, counts = parser.parse_args(), {"compared": 0, "run": 0, "failed": 0}
    warnings.simplefilter("ignore")
    for op in OPERATORS:
        if options.names and op.name not in options.names:
            continue
        for description, check in checks(op, options.kernels, options.share):
            counts["run"] += 1
            try:
                counts["compared"] += check() is not False
            except Exception as error:
                counts["failed"] += 1
                reason = " ".join(str(error).split())[:200]
                print(
                    f"{op.full_name}: {description}: {type(error).__name__}: {reason}", flush=True
                )
    print(counts)
    raise SystemExit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
