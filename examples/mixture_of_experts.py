"""A mixture-of-experts layer with skewed routing, checked against a loop in NumPy."""

import numpy as np

import gemmsmith as gs

TOKENS, WIDTH, HIDDEN = 512, 256, 512
EXPERTS, CHOICES = 32, 2


@gs.fuse
def route(x: np.ndarray, router: np.ndarray, taste: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's best scores, and the experts that they belong to."""
    return gs.topk(x @ router + taste, CHOICES)


@gs.fuse
def expand(x: np.ndarray, w: gs.Packed, bias: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return gs.silu(gs.grouped_matmul(x, w, ends=ends) + gs.per_group(bias, ends))


@gs.fuse
def contract(h: np.ndarray, w: gs.Packed, gates: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return gs.grouped_matmul(h, w, ends=ends) * gates[:, None]


def layer(
    x: np.ndarray,
    experts: np.ndarray,
    gates: np.ndarray,
    up: gs.Packed,
    bias: np.ndarray,
    down: gs.Packed,
) -> np.ndarray:
    """Sort the tokens by expert, so that two launches serve all the experts."""
    order = np.argsort(experts, axis=None)
    ends = np.bincount(experts.ravel(), minlength=EXPERTS).cumsum()
    hidden = expand(x[order // CHOICES], up, bias, ends)
    opinions = contract(hidden, down, gates.ravel()[order], ends)
    return opinions[np.argsort(order)].reshape(len(x), CHOICES, WIDTH).sum(axis=1)


def numpy_layer(
    x: np.ndarray,
    experts: np.ndarray,
    gates: np.ndarray,
    up: np.ndarray,
    bias: np.ndarray,
    down: np.ndarray,
) -> np.ndarray:
    y = np.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, ranks = np.nonzero(experts == expert)
        z = x[tokens] @ up[expert] + bias[expert]
        y[tokens] += (z / (1 + np.exp(-z))) @ down[expert] * gates[tokens, ranks, None]
    return y


def main() -> None:
    rng = np.random.default_rng(0)
    router = rng.standard_normal((WIDTH, EXPERTS), np.float32) / WIDTH**0.5
    up = rng.standard_normal((EXPERTS, WIDTH, HIDDEN), np.float32) / WIDTH**0.5
    bias = rng.standard_normal((EXPERTS, HIDDEN), np.float32)
    down = rng.standard_normal((EXPERTS, HIDDEN, WIDTH), np.float32) / HIDDEN**0.5
    packed_up, packed_down = gs.pack(up), gs.pack(down)  # laid out once, for every later call

    for batch in range(1, 4):  # each is routed differently, and only the first compiles
        x = rng.standard_normal((TOKENS, WIDTH), np.float32)
        taste = rng.standard_normal(EXPERTS, np.float32)  # favours a few experts
        scores, experts = route(x, router, taste)
        gates = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)

        y = layer(x, experts, gates, packed_up, bias, packed_down)

        error = np.abs(y - numpy_layer(x, experts, gates, up, bias, down)).max()
        loads = np.bincount(experts.ravel(), minlength=EXPERTS)
        print(
            f"batch {batch}: the busiest expert has {loads.max()} of {TOKENS} tokens, and "
            f"{np.sum(loads == 0)} of {EXPERTS} have none; differs from NumPy by {error:.1e}"
        )
        if not error < 1e-4:
            raise SystemExit("gemmsmith and NumPy disagree")


if __name__ == "__main__":
    main()
