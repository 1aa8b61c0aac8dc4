"""Random functions against NumPy, and the graphs that are hardest to schedule."""

import math
import random
import re
import warnings

import numpy as np
import pytest

import gemmsmith as gs
from tests.reductions.oracles import PLAIN, check, softmax
from tests.support import assert_identical, normal, whole_numbers

EXACT = ("sum", "max", "min", "argmax", "argmin", "any", "all")
ROUNDED = ("mean", "var", "logsumexp")
SIZES = {
    "empty": [0, 1, 2, 3, 4],
    "square": [2, 3, 3, 3, 3, 3],
    "small": [1, 2, 3, 3, 5, 17, 33],
    "large": [1, 3, 7, 40, 600, 9000],
}


class RandomFunction:
    """Lines of NumPy, written at random and evaluated as they are written.

    Values are small whole numbers, so most results are exact. Nothing that jumps, such as a
    comparison or a position, is asked of those that are `rounded`.
    """

    def __init__(self, seed, sizes, most_steps=8):
        self.random = random.Random(seed)
        self.sizes = [self.random.choice(sizes) for _ in range(3)]
        self.dtype = self.random.choice([np.float32] * 3 + [np.float64])
        self.arguments, self.values, self.lines = {}, {}, []
        self.rounded, self.unused, self.scale = set(), [], 1.0
        shape = [self.size() for _ in range(self.random.choice([1, 2, 2, 2, 2, 2, 3]))]
        first = self.argument(shape)
        if self.random.random() < 0.85:
            self.product(first)
        steps = [self.product, self.view, self.topk, self.take]
        steps += [self.elementwise, self.reduction, self.normalised] * 2
        wanted = self.random.randint(2, most_steps)
        while len(self.lines) < wanted:
            self.random.choice(steps)(self.pick())
        self.results = [*self.unused, *[self.pick()] * (self.random.random() < 0.3)]
        self.source = "\n    ".join(
            [
                f"def function(lib, {', '.join(self.arguments)}):",
                *self.lines,
                f"return {', '.join(self.results)},",
            ]
        )

    def fused(self):
        scope = {"np": np}
        exec(self.source, scope)
        function = scope["function"]
        return gs.fuse(lambda *arguments: function(gs, *arguments))

    def size(self):
        return self.random.choice(self.sizes)

    def pick(self):
        names = [name for name in self.values if name not in self.arguments] or [*self.values]
        return self.random.choice(names[-self.random.choice([1, 2, 4, 99]) :])

    def argument(self, shape, values=None, may_pack=False):
        name = f"a{len(self.arguments)}"
        if math.prod(shape) > 1 << 21:
            shape = [1] * len(shape)
        if values is None:
            dtype = self.random.choice([self.dtype] * 9 + [np.float64, np.int16])
            values = whole_numbers(*shape, dtype=dtype, seed=len(self.arguments))
        if values.ndim > 1 and self.random.random() < 0.25:
            values = np.asfortranarray(values)
        packs = may_pack and values.ndim == 2 and self.random.random() < 0.25
        self.values[name], self.arguments[name] = values, gs.pack(values) if packs else values
        return name

    def write(self, expression, *used, rounds=False):
        """Add a line, unless NumPy refuses it or its values are too large to be exact."""
        try:
            with warnings.catch_warnings(action="ignore"):
                value = np.asarray(eval(expression, {"np": np, "lib": PLAIN}, self.values))
        except (ValueError, TypeError, IndexError):
            return None
        largest = abs(value.astype(float)).max(initial=0)
        if not largest < 2000 or value.dtype == np.float16:
            return None
        name = f"v{len(self.lines)}"
        self.values[name], self.scale = value, max(self.scale, largest)
        self.lines.append(f"{name} = {expression}")
        self.unused = [*(other for other in self.unused if other not in used), name]
        if rounds or not self.rounded.isdisjoint(used):
            self.rounded.add(name)
        return name

    def combine(self, template, x, y):
        """Like `write`, if the result is of a modest size."""
        shapes = self.values[x].shape, self.values[y].shape
        if "@" in template:
            size = math.prod(shapes[0][:-1]) * math.prod(shapes[1][:-2] + shapes[1][-1:])
        else:
            size = math.prod(map(max, *((1,) * (9 - len(s)) + s for s in shapes)))
        return self.write(template.format(x, y), x, y) if size < 1 << 22 else None

    def product(self, x):
        shape, kind = self.values[x].shape, self.random.random()
        if not shape:
            return
        if kind < 0.55:
            batch = self.random.choice([(), (), shape[:-2]])
            other = self.random.choice([(*batch, shape[-1], self.size())] * 5 + [shape[-1:]])
            self.combine("{} @ {}", x, self.argument(other, may_pack=True))
        elif kind < 0.7:
            self.combine("{} @ {}", self.argument((self.size(), shape[-2:][0])), x)
        else:
            self.combine("{} @ {}", x, self.random.choice([*self.values]))

    def elementwise(self, x):
        shape, kind = self.values[x].shape, self.random.random()
        if kind < 0.2:
            forms = ["abs({})", "{} * 2", "1 - {}", "{}.astype(np.float64)"]
            if x not in self.rounded:
                forms += ["{} > 0", "{}.astype(np.int32)"]
            self.write(self.random.choice(forms).format(x), x)
            return
        if kind < 0.45:
            y = self.argument([self.random.choice([1, n]) for n in shape])
        else:
            y = self.pick() if kind < 0.85 else self.random.choice([*self.values])
        forms = ["{} + {}", "{} - {}", "{} * {}", "np.maximum({}, {})"]
        if self.rounded.isdisjoint((x, y)):
            forms += ["{} == {}", "np.where({0} > {1}, {0}, 1)"]
        self.combine(self.random.choice(forms), x, y)

    def view(self, x):
        shape = self.values[x].shape
        keys = [":", ":", ":", "0", "-1", "1:", ":1", ":2", "::-1", "::2", "None"]
        key = ", ".join(self.random.choice(keys) for _ in shape) or "None"
        forms = [f"{x}[{key}]"] * 4 + [f"{x}.T", f"{x}.T", f"{x}.reshape(-1)", f"{x}[..., None]"]
        forms += [f"{x}.reshape({shape[::-1]})", f"np.swapaxes({x}, -1, -2)"]
        wider = tuple(self.size() if n == 1 else n for n in shape)
        forms += [f"np.broadcast_to({x}, {wider})"] * (math.prod(wider) < 1 << 21)
        if all(shape) and len(shape) < 5:
            self.write(self.random.choice(forms), x)

    def axis(self, x):
        ndim = self.values[x].ndim
        return self.random.choice([-1, *range(ndim)])

    def reduction(self, x, keepdims=None):
        kinds = ("sum", "max", "min") if x in self.rounded else EXACT
        kind = self.random.choice(kinds + ROUNDED)
        axis = self.random.choice([self.axis(x)] * 6 + [None, (self.axis(x), self.axis(x))])
        keepdims = keepdims or self.random.random() < 0.4
        if kind == "logsumexp" and (self.values[x].dtype.kind != "f" or not self.values[x].ndim):
            return None
        if not self.values[x].ndim:
            axis = None
        function = "lib.logsumexp" if kind == "logsumexp" else f"np.{kind}"
        line = f"{function}({x}, {axis}, keepdims={keepdims})"
        return self.write(line, x, rounds=kind in ROUNDED)

    def normalised(self, x):
        if reduced := self.reduction(x, keepdims=self.random.random() < 0.8):
            self.combine(self.random.choice(["{} - {}", "np.minimum({}, {})"]), x, reduced)

    def topk(self, x):
        if not self.values[x].ndim or not self.values[x].size:
            return
        axis = self.axis(x)
        length = self.values[x].shape[axis]
        k = min(self.random.choice([1, 2, 3, self.size(), length]), length)
        call = f"lib.topk({x}, {k}, {axis}, largest={self.random.random() < 0.6})"
        for field in [0] if x in self.rounded else self.random.choice([[0], [1], [0, 1]]):
            self.write(f"{call}[{field}]", x)

    def take(self, x):
        shape = self.values[x].shape
        if not shape or not all(shape):
            return
        axis = self.axis(x) % len(shape)
        found = [
            name
            for name, value in self.values.items()
            if value.dtype == np.int64
            and value.ndim == len(shape)
            and all(n in (1, shape[i]) for i, n in enumerate(value.shape) if i != axis)
            and abs(value).max(initial=0) < shape[axis]
        ]
        if found and self.random.random() < 0.8:
            indices = self.random.choice(found)
        else:
            sizes = [self.random.choice([n, n, n, 1]) for n in shape]
            sizes[axis] = self.random.choice([1, 1, 2, shape[axis]])
            picks = np.random.default_rng(sizes).integers(-shape[axis], shape[axis], sizes)
            indices = self.argument(sizes, picks)
        if self.random.random() < 0.15:
            x = self.argument([*(self.random.choice([1, n]) for n in shape[:axis]), *shape[axis:]])
        self.write(f"np.take_along_axis({x}, {indices}, {axis})", x, indices)

    def check(self, results):
        for name, actual in zip(self.results, results, strict=True):
            expected = self.values[name]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
            if name in self.rounded:
                np.testing.assert_allclose(actual, expected, 1e-3, 1e-4 * self.scale, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize("sizes", ["empty", "square", "small"])
def test_random_functions_can_be_planned(sizes):
    for seed in range(200):
        case = RandomFunction(seed, SIZES[sizes], most_steps=16)
        fused, arguments = case.fused(), case.arguments.values()
        try:
            fused.plan(*arguments)
            case.check(fused.reference(*arguments))
        except Exception as error:
            error.add_note(f"seed {seed}:\n{case.source}")
            raise


@pytest.mark.parametrize("seed", range(1000, 1012))
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.sweep(3)
def test_random_functions(sizes, seed):
    case = RandomFunction(seed, SIZES[sizes])
    print(case.source)
    fused, arguments = case.fused(), case.arguments.values()
    with gs.Handle(threads=1):
        results = fused(*arguments)
    case.check(results)

    limit = 0
    try:
        with gs.Handle(workspace_limit=limit):
            fused.plan(*arguments)
    except gs.WorkspaceError as refusal:
        limit = int(re.search(r"needs (\d+) bytes", str(refusal))[1])
    with gs.Handle(threads=3, workspace_limit=limit):
        cramped = fused(*arguments)
    outs = tuple(np.full_like(result, 77) for result in results)
    with gs.Handle(threads=5):
        fused(*arguments, out=outs)
    for actual, expected in zip((*cramped, *outs), results * 2, strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: np.take_along_axis(z, z.argmax(1, keepdims=True) - 1, 1),
        lambda z: (z - z.sum(1, keepdims=True)[::-1]).sum(1),
    ],
)
def test_a_plain_reduction_that_waits_for_another_along_the_same_axis(function):
    z = whole_numbers(5, 7)
    assert_identical(gs.fuse(function)(z), function(z))


@pytest.mark.parametrize(("m", "n", "k"), [(3, 700, 900), (300, 20, 2000), (3, 9000, 64)])
def test_a_product_that_is_computed_twice_has_the_same_bits(m, n, k):
    @gs.fuse
    def gap_to_the_peak(x, w):
        z = x @ w
        return gs.topk(z - z.max(), 1, 0)[0].max()

    for seed in range(4):
        assert gap_to_the_peak(normal(m, k, seed=seed), normal(k, n)) == 0


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda lib, z, x: z[:, 1:].max(1),
        lambda lib, z, x: (z + x[:, :1]).T[::-2, 3:].sum(0),
        lambda lib, z, x: z.ravel().argmax(),
        lambda lib, z, x: z.reshape(1, -1).var(1, keepdims=True),
        lambda lib, z, x: lib.topk(softmax(z, 0), 3)[0],
        lambda lib, z, x: (z - (z.sum(1) @ x).sum()).max(1),
    ],
)
def test_only_reductions_need_no_room_for_the_product(epilogue):
    x = np.broadcast_to(np.float32(1), (100_000, 16))
    with gs.Handle(threads=2):
        plan = gs.fuse(lambda x, y: epilogue(gs, x @ y.T, x)).plan(x, x)
    assert plan.workspace_bytes < 100 << 20
    x = whole_numbers(21, 4)
    check(epilogue, x, whole_numbers(4, 37), x)


@pytest.mark.parametrize("key", [np.s_[1:, :-1], np.s_[..., ::-3], np.s_[1, 2:5, 4], np.s_[:, :0]])
def test_slices_of_a_batched_product(key):
    def epilogue(lib, z, bias):
        return (z + bias)[key].sum(-1)

    x, w, bias = whole_numbers(3, 9, 4), whole_numbers(4, 11), whole_numbers(3, 1, 11)
    for operand in (w, gs.pack(w), whole_numbers(3, 4, 11)):
        assert "unpack" not in str(check(epilogue, x, operand, bias))
