"""Targets that JAX cannot trace: the error that says so, and the wrapper that runs them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import tmjax as tm

KEY, RULE = jax.random.key(0), tm.quadrature.gauss_hermite(2, 6)
COV = np.array([[2.0, 0.6], [0.6, 0.5]])


def scipy_normal(mean, vectorized=False):
    law = stats.multivariate_normal(mean, COV)
    return tm.host_density(law.logpdf, lambda x: np.linalg.solve(COV, (law.mean - x).T).T, vectorized)


def assert_fits(fit, mean):
    assert fit.converged
    x = np.asarray(fit.map(np.vstack([np.zeros(2), np.eye(2)])))
    np.testing.assert_allclose(x[0], mean, atol=1e-4)
    np.testing.assert_allclose((x[1:] - x[0]).T, np.linalg.cholesky(COV), atol=1e-4)


def fit(target):
    return tm.fit_density(tm.triangular_map(2, 1), target, RULE)


def test_fits_see_new_functions_and_values_without_compiling(compilations):
    assert_fits(fit(scipy_normal([1.0, -2.0])), [1, -2])
    compilations.clear()
    mean = np.array([5.0, 3.0])
    target = scipy_normal(mean, vectorized=True)
    assert_fits(fit(target), [5, 3])
    shift = np.zeros(2)
    moving = tm.host_density(lambda x: target.function(x - shift), lambda x: target.gradient(x - shift))
    assert_fits(fit(moving), mean)
    shift = np.array([1.0, 1.0])
    assert_fits(fit(moving), mean + 1)
    assert compilations == []


def test_a_traced_fit_of_a_far_target():
    """Under jit the search for the mode is always compiled, with its Hessians."""
    assert_fits(jax.jit(lambda: fit(scipy_normal([1e5, -3e4], vectorized=True)))(), [1e5, -3e4])


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e6])
def test_derivatives_in_any_units(scale):
    def both(x):
        u = x / scale
        gradient = np.array([2 / u[0] - np.cosh(u[1]), -u[0] * np.sinh(u[1])]) / scale
        return 2 * np.log(u[0]) - u[0] * np.cosh(u[1]), gradient

    target, x = tm.host_density(both, gradient=True), scale * np.array([0.7, 0.3])
    exact = -np.array([[2 / 0.49, np.sinh(0.3)], [np.sinh(0.3), 0.7 * np.cosh(0.3)]])
    gradient, hessian = jax.jit(lambda x: (jax.jacfwd(target)(x), jax.hessian(target)(x)))(x)
    np.testing.assert_allclose(gradient, both(x)[1])
    np.testing.assert_allclose(np.asarray(hessian) * scale**2, exact, rtol=1e-5)


def test_one_host_call_for_a_chunk():
    calls = []

    def record(name, function):
        return lambda x: calls.append((name, x.shape)) or function(x)

    target = tm.host_density(record("value", lambda x: -(x**2).sum(axis=1)), record("gradient", lambda x: -2 * x), True)
    jax.block_until_ready(jax.jit(jax.grad(tm.density_loss), static_argnums=1)(tm.Affine([0, 0], 1), target, RULE))
    assert calls == [("value", (36, 2)), ("gradient", (36, 2))]


def test_samplers_need_no_gradient(float32):
    def half_normal(x):
        x -= 1  # overwrites its argument
        return -math.inf if x[0] < 0 else -(x[0] ** 2) / 2

    target, proposal = tm.host_density(half_normal), tm.Normal([1.0], 4.0)
    weighted = tm.importance_sample(KEY, proposal, target, 10_000)
    chains = tm.independence_metropolis(KEY, proposal, target, 2500)
    assert weighted.log_evidence == pytest.approx(0.5 * math.log(math.pi / 2), abs=0.05)
    means = np.asarray(weighted.weights) @ np.asarray(weighted.samples), np.asarray(chains.samples).mean()
    assert np.hstack(means) == pytest.approx(1 + math.sqrt(2 / math.pi), abs=0.04)


def test_a_missing_gradient_is_named():
    target = tm.host_density(stats.multivariate_normal(np.zeros(2)).logpdf)
    for call in (lambda: fit(target), lambda: tm.nuts(KEY, tm.StandardNormal(2), target, 10)):
        with pytest.raises(TypeError, match=r"host_density\(log_density, gradient\)"):
            call()


def test_points_that_a_function_could_not_take():
    target = tm.host_density(lambda x: -math.exp(np.asarray_chkfinite(x)[0]))
    np.testing.assert_array_equal(target([[0], [np.nan], [np.inf], [1e4]]), [-1, np.nan, np.nan, np.nan])
    assert target(np.zeros((0, 1))).shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tm.host_density(stats.norm()), TypeError, "pass its logpdf"),
        (lambda: tm.host_density(np.sum, np.ones(2)), TypeError, "gradient must be"),
        (lambda: tm.host_density(stats.norm.logpdf)([1, 2]), ValueError, r"shape \(2,\), but \(\)"),
        (lambda: tm.host_density(np.sum, vectorized=True)(np.eye(2)), ValueError, r"\(2,\) was expected"),
        (lambda: tm.host_density(np.sum, True)([1, 2]), TypeError, "must return a pair"),
        (lambda: tm.host_density(lambda x: None)([1, 2]), TypeError, "real numbers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def assigns_to_its_argument(x):
    x[0] = 1
    return x.sum()


def assigns_to_an_array(x):
    y = np.zeros(2)
    y[0] = x[0]
    return y.sum()


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: np.exp(x).sum(),
        lambda x: stats.norm.logpdf(x).sum(),
        lambda x: stats.multivariate_normal.logpdf(x, np.zeros(2)),
        lambda x: math.exp(x[0]),
        lambda x: 0.0 if x[0] > 0 else -np.inf,
        lambda x: x[x > 0].sum(),
        lambda x: [1.0, 2.0][x.argmax()],
        lambda x: {0: 1.0}[x[0]],
        lambda x: float(f"{x[0]:.2f}"),
        lambda x: x.flat[0],
        lambda x: x.fill(0),
        assigns_to_its_argument,
        assigns_to_an_array,
    ],
)
def test_untraceable_targets_are_offered_the_wrapper(log_density):
    with pytest.raises(TypeError, match=r"cannot trace log_density.*jax\.numpy.*host_density"):
        fit(log_density)


@pytest.mark.parametrize(
    ("log_density", "error"),
    [(lambda x: x.summ(), AttributeError), (lambda x: x * None, TypeError), (lambda x: x @ jnp.ones(3), TypeError)],
)
def test_other_mistakes_keep_their_own_errors(log_density, error):
    with pytest.raises(error) as caught:
        fit(log_density)
    assert "cannot trace" not in str(caught.value)
