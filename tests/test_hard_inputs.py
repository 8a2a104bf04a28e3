"""Inputs of kinds that broke other libraries, where no test of one module covers them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tmjax as tm
from tmjax.quadrature import gauss_hermite, smolyak

SPARSE = smolyak(3, 2)


@pytest.mark.parametrize("options", [{}, {"rectifier": "softplus"}])
def test_the_default_map_inverts_what_a_bounded_slope_cannot(options):
    T = tm.triangular_map(1, 3, **options).with_coefficients([0, 0, 0, -(2**0.5)])  # h = 1 - t^2
    x = T.inverse([[1.0], [2.0]])
    assert_allclose(T(x), [[1], [2]], rtol=1e-9)
    if options:
        assert_allclose(x[0], 0.879028, atol=1e-6)


def test_negative_weights_are_kept_in_sums():
    assert SPARSE.weights.min() < 0
    loss = tm.density_loss(tm.Affine(np.zeros(3), 2), lambda x: -jnp.sum(x**4), SPARSE)
    assert_allclose(loss, 3 * 16 * 3 - 3 * np.log(2))  # E z^4 = 3


@pytest.mark.parametrize(
    "call",
    [
        lambda T: tm.fit_density(T, lambda x: -x @ x, SPARSE, batch_size=8, key=jax.random.key(0)),
        lambda T: tm.fit_samples(T, SPARSE.nodes, SPARSE.weights),
        lambda T: tm.sample_loss(T, SPARSE.nodes, SPARSE.weights),
        lambda T: tm.sinkhorn_divergence(SPARSE.nodes, SPARSE.nodes, x_weights=SPARSE.weights),
    ],
)
def test_negative_weights_are_refused_where_they_are_probabilities(call):
    with pytest.raises(ValueError, match="negative"):
        call(tm.Affine(np.zeros(3), 1))


@pytest.mark.parametrize(("x64", "dtype"), [(False, np.float32), (True, np.float64), (True, np.float32)])
def test_an_optimizers_state_keeps_its_dtype_and_compiles_once(x64, dtype, compilations):
    def fit(mean):
        target = lambda x: -0.5 * jnp.sum((x.astype(float) - jnp.asarray(mean, float)) ** 2)
        T = tm.Affine(np.zeros(1, dtype), np.ones(1, dtype))
        return tm.fit_density(T, target, gauss_hermite(1, 3), optimizer=optax.lbfgs(), standardize=False)

    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):  # optax mixes dtypes.
        first = fit(np.array([1.0]))
        compilations.clear()
        second = fit(np.array([2.0]))
        assert compilations == []
        assert first.converged and second.converged and second.map.shift.dtype == dtype
    assert_allclose([first.map.shift, second.map.shift], [[1], [2]], atol=1e-3)


def test_the_gradient_of_4096_points_in_blocks_is_the_dense_one(float32, rng):
    x, y = rng.normal(size=(2, 4096, 2)).astype(np.float32) + np.float32([[[0, 0]], [[1, 0]]])
    loss = lambda x, size: tm.sinkhorn_divergence(x, y, epsilon=20.0, block_size=size)
    blocks, dense = (jax.jit(jax.grad(loss), static_argnums=1)(x, size) for size in (64, 4096))
    assert_allclose(4096 * blocks, 4096 * dense, atol=1e-3)
    assert_allclose(blocks.sum(axis=0), 2 * (x - y).mean(axis=0), atol=1e-3)
