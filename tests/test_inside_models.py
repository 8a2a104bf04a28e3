"""Maps as parts of equinox models, and pullbacks in BlackJAX."""

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

import tmjax as tm
from tmjax.core.extras import default_promotion

KEY = jax.random.key(0)


def train(loss, model, steps=1500):
    """AdamW on every leaf, with no filter."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.05, steps), weight_decay=1e-6)

    def step(state, _):
        gradient = jax.grad(loss)(state[0])
        with default_promotion():
            updates, memory = optimizer.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), memory), None

    return jax.jit(lambda model: jax.lax.scan(step, (model, optimizer.init(model)), length=steps)[0][0])(model)


def test_a_map_is_a_field_of_a_model(rng):
    """A regression whose noise is log-normal, with the law of the noise learnt beside the slope."""

    class Regression(eqx.Module):
        slope: jax.Array
        noise: tm.Map

    x, z = rng.normal(size=(2, 400))
    y = np.exp(2 * x + 1 + 0.5 * z)

    def loss(model):
        return tm.sample_loss(model.noise, (y * jnp.exp(-model.slope * x))[:, None]) + model.slope * x.mean()

    start = Regression(np.zeros(()), tm.Compose(tm.Inverse(tm.Bounded(0, np.inf)), tm.triangular_map(1, 1)))
    model, exact = train(loss, start), stats.linregress(x, np.log(y))
    assert jax.tree.structure(model) == jax.tree.structure(start)
    np.testing.assert_allclose(model.slope, exact.slope, atol=1e-3)
    spread = (np.log(y) - exact.slope * x).std()
    np.testing.assert_allclose(model.noise(np.exp(exact.intercept + spread * np.c_[[0, 1]])), [[0], [1]], atol=2e-3)


def test_one_network_gives_a_posterior_for_each_data_set(rng):
    """With a standard normal prior and three observations of unit variance, the posterior is N(sum / 4, 1 / 4)."""
    T, rule = tm.triangular_map(1, 2), tm.quadrature.gauss_hermite(1, 8)
    data, unseen = rng.normal(size=(2, 16, 3))

    def loss(network):
        def one(y):
            return tm.density_loss(T.with_coefficients(network(y)), lambda x: -(x @ x + ((y - x) ** 2).sum()) / 2, rule)

        return jax.vmap(one)(data).mean()

    network = train(loss, eqx.nn.Linear(3, T.coefficients.size, key=KEY))
    z = np.array([[-1.0], [0.0], [2.0]])
    found = jax.jit(jax.vmap(lambda y: T.with_coefficients(network(y))(z)))(unseen)
    np.testing.assert_allclose(found[..., 0], unseen.sum(axis=1, keepdims=True) / 4 + z.T / 2, atol=2e-3)


def test_blackjax_samples_a_pullback_as_it_is():
    T = tm.triangular_map(2, 2)
    T = T.with_coefficients([0.7 * (term[:2] == (1, "offset") and term.multi_index[0] == 2) for term in T.terms])
    assert np.asarray(T.coefficients).any()  # a banana, though not the right one
    sampler = blackjax.nuts(tm.pullback(T, tm.examples.banana), step_size=0.3, inverse_mass_matrix=np.ones(2))

    def step(state, key):
        state = sampler.step(key, state)[0]
        return state, state.position

    with default_promotion():
        x = jax.jit(lambda: T(jax.lax.scan(step, sampler.init(jnp.zeros(2)), jax.random.split(KEY, 10_000))[1]))()
    x = np.asarray(x)[::10]
    assert min(stats.kstest(z, stats.norm.cdf).pvalue for z in (x[:, 0], x[:, 1] - x[:, 0] ** 2)) > 0.01
