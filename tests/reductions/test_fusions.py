"""Whole epilogues: the families that CUTLASS ships as fixed fusions, and work after reductions."""

import numpy as np
import pytest
import scipy.special

import gemmsmith as gs
from tests.reductions.oracles import check, softmax
from tests.support import normal

M, N, K = 45, 700, 24
X, W = normal(M, K) / 4, normal(K, N)
C, AUX, ROW, COLUMN = normal(M, N), normal(M, N, seed=1), normal(N), normal(M, 1)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def relu(z):
    return np.maximum(z, 0)


def test_linear_combination():
    check(lambda lib, z, c: 1.5 * z - 0.25 * c, X, W, C, kernels=1, **CLOSE)


def test_bias_for_each_row_and_each_column():
    check(lambda lib, z, a, b: relu(z + a + b), X, W, ROW, COLUMN, kernels=1, **CLOSE)


def test_vector_alpha_and_beta():
    check(lambda lib, z, a, b, c: a * z + b * c, X, W, ROW, COLUMN, C, kernels=1, **CLOSE)


def test_activation_with_its_input_saved():
    def epilogue(lib, z, bias):
        saved = z + bias
        return np.tanh(saved), saved.astype(np.float16)

    check(epilogue, X, W, ROW, kernels=1, rtol=1e-3, atol=1e-5)


def test_residual_after_the_activation():
    check(lambda lib, z, bias, c: relu(z + bias) + c, X, W, ROW, C, kernels=1, **CLOSE)


def test_scaled_output_with_both_absolute_maxima():
    def epilogue(lib, z, bias, scale, saved_scale):
        saved = z + bias
        active = relu(saved)
        return active * scale, saved * saved_scale, abs(active).max(), abs(saved).max()

    plan = check(epilogue, X, W, ROW, np.float32(0.5), np.float32(4), **CLOSE)
    assert str(plan).count("product") == 1


def test_activation_backward_with_the_bias_gradient():
    def epilogue(lib, z, saved):
        gradient = np.where(saved > 0, z, 0)
        return gradient, gradient.sum(0)

    assert str(check(epilogue, X, W, AUX, **CLOSE)).count("product") == 1


def test_topk_softmax():
    def epilogue(lib, z):
        best, _ = lib.topk(z, 4)
        return np.where(z >= best[:, -1:], np.exp(z - lib.logsumexp(best, 1, keepdims=True)), 0)

    check(epilogue, X, W, kernels=1, **CLOSE)


def layer_norm(lib, z, gain):
    centred = z - z.mean(-1, keepdims=True)
    return centred / np.sqrt(z.var(-1, keepdims=True) + 1e-5) * gain


def scaled_by_row(lib, z, gain):
    scale = abs(z * gain).max(1, keepdims=True) / 127
    return z * gain / scale, scale[:, 0]


def routing(lib, z, gain):
    best, experts = lib.topk(z * gain, 4)
    return softmax(best, 1), experts


def entropy(lib, z, gain):
    log_p = z * gain - lib.logsumexp(z * gain, 1, keepdims=True)
    return -(np.exp(log_p) * log_p).sum(1)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda lib, z, gain: softmax(z * gain, 1),
        lambda lib, z, gain: softmax(z * gain, 0),
        lambda lib, z, gain: z / np.sqrt((z * z).mean(1, keepdims=True) + 1e-6) * gain,
        layer_norm,
        scaled_by_row,
        routing,
        entropy,
    ],
)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 9, 3), (45, 700, 24), (200, 2500, 600)])
def test_a_reduction_feeds_more_work_in_the_same_kernel(epilogue, m, n, k):
    check(epilogue, normal(m, k) / k**0.5, normal(k, n), normal(n), kernels=1, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("m", "n", "k"), [(2, 3000, 400), (8, 300_000, 2)])
def test_softmax_of_few_or_very_long_rows(m, n, k):
    check(lambda lib, z: softmax(z, 1), normal(m, k) / k**0.5, normal(k, n), rtol=1e-4, atol=0)


def test_reductions_of_both_axes_and_of_everything_feed_more_work():
    def epilogue(lib, z):
        return softmax(z, 1).sum(0), z - z.mean(0) - z.mean(1, keepdims=True), z / abs(z).max()

    check(epilogue, X, W, **CLOSE)


def test_a_result_may_overwrite_an_argument():
    f = gs.fuse(lambda x, w, c: (x @ w - c, c * (x @ w).max(1, keepdims=True)))
    expected, c, other = f(X, W, C), C.copy(), np.empty_like(C)
    f(X, W, c, out=(c, other))
    np.testing.assert_array_equal(c, expected[0])
    np.testing.assert_array_equal(other, expected[1])


@pytest.mark.parametrize("prepare", [np.asarray, gs.pack])
@pytest.mark.parametrize("m", [1, 45])
def test_gated_products_share_a_kernel(m, prepare):
    @gs.fuse
    def swiglu(x, u, v):
        return gs.silu(x @ u) * (x @ v)

    x, u, v = normal(m, 600) / 25, normal(600, 70), normal(600, 70, seed=1)
    arguments = x, prepare(u), prepare(v)
    expected = (x @ u) * scipy.special.expit(x @ u) * (x @ v)
    np.testing.assert_allclose(swiglu(*arguments), expected, **CLOSE)
    assert "1 kernel," in str(swiglu.plan(*arguments))


def test_a_gate_can_be_saved_beside_the_gated_product():
    check(lambda lib, z, x, v: (z, z * (x @ v)), X, W, X, normal(K, N, seed=1), kernels=1, **CLOSE)


def test_products_of_different_depths_share_a_kernel():
    y, v = normal(M, 1100) / 32, normal(N, 1100).T
    check(lambda lib, z, y, v: (z + y @ v).argmax(1), X, W, y, v, kernels=1)


def test_a_two_layer_network_is_two_kernels():
    def network(lib, z, bias, second):
        return softmax(relu(z + bias) @ second, 1)

    plan = check(network, X, W, ROW, normal(N, 10) / 26, kernels=2, **CLOSE)
    assert f"{M} x {N} x {K}" in str(plan)
    assert f"{M} x 10 x {N}" in str(plan)


def test_attention():
    def attend(lib, scores, values):
        return softmax(scores / 4, -1) @ values

    keys = normal(2, 3, 50, 16).swapaxes(-1, -2)
    check(attend, normal(2, 3, 20, 16), keys, normal(2, 3, 50, 16, seed=1), kernels=1, **CLOSE)


def test_reductions_of_plain_inputs_come_first():
    @gs.fuse
    def cosines(x, y):
        return (x / np.linalg.norm(x, axis=1, keepdims=True)) @ y / np.sqrt((y * y).sum(0))

    np.testing.assert_allclose(cosines(X, W), cosines.__wrapped__(X, W), **CLOSE)
    assert str(cosines.plan(X, W)).count("prologue reduction") == 2
    assert "kernel 3: product" in str(cosines.plan(np.tile(X, (4, 1)), W))


def test_a_shared_subexpression_is_computed_once():
    f = gs.fuse(lambda x, w: (np.tanh(x @ w) + 1, np.tanh(x @ w).sum(1), np.tanh(x @ w) > 0))
    assert str(f.plan(X, W)).count("tanh") == 1
