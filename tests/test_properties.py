"""What must hold of every map. A structure compiles, so few are evaluated, and each with many coefficients."""

import io
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import band
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import tmjax as tm
from tmjax.basis import Hermite, HermiteFunctions, Legendre, RadialBasis


def examples(count, **options):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None, **options)


def numbers(shape, size, dtype=np.float64):
    return arrays(np.float32, shape, elements=st.floats(-size, size, width=32, allow_subnormal=False)).map(dtype)


def with_values(T, values):
    """`with_coefficients`, with nothing to compile."""
    leaves, structure = jax.tree.flatten(T)
    parts = np.split(values, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return structure.unflatten([part.reshape(leaf.shape) for part, leaf in zip(parts, leaves)])


def flat(T):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(T)])


def near(T, size, dtype=np.float64):
    """Maps whose coefficients are within `size` of those of T."""
    return numbers(flat(T).shape, size).map(lambda change: with_values(T, (flat(T) + change).astype(dtype)))


DTYPES = st.sampled_from([np.float64, np.float32])
BOUNDS, SCALES = st.floats(2, 6), st.floats(0.5, 4)
XML_BASES = st.sampled_from([Hermite(normalization="weight"), HermiteFunctions(linear=False)]) | st.builds(
    RadialBasis, st.integers(3, 5), SCALES, st.integers(1, 2)
)
BASES = XML_BASES | st.one_of(
    st.builds(
        Hermite, st.none() | BOUNDS, st.sampled_from(["linear", "constant"]), st.sampled_from(["normal", "monic"])
    ),
    st.builds(Legendre, st.none() | BOUNDS, st.sampled_from(["linear", "constant"]), st.floats(2, 4)),
    st.just(HermiteFunctions()),
)
OPTIONS = {
    "rectifier": st.sampled_from(["shifted_square", "softplus", "squareplus", "exp", "square"]),
    "floor": st.floats(1e-6, 0.5),
    "nodes": st.none() | st.integers(24, 40),
}


@st.composite
def triangular_maps(draw, dims, bases=BASES, options=OPTIONS, contiguous=False):
    dim = draw(dims)
    each = lambda values: draw(st.lists(values, min_size=dim, max_size=dim))
    graph = band(dim, draw(st.integers(0, dim))) if contiguous else np.tril(draw(arrays(bool, (dim, dim))))
    terms = draw(st.sampled_from(["total", "full", "no_mixed", "diagonal"]))
    chosen = draw(st.fixed_dictionaries(options))
    return tm.triangular_map(dim, each(st.integers(1, 3)), graph, terms=terms, basis=each(bases), **chosen)


# Evaluation.


@jax.jit
def evaluate(T, x):
    y, log_det = T.forward_and_log_det(x)
    return y, log_det, T.jacobian(x), *T.inverse_and_log_det(y)


def check_evaluation(T, x):
    """T is triangular and increasing, has its Jacobian's log-determinant, and inverts as well as rounding allows."""
    eps, dim = np.finfo(x.dtype).eps, T.dim
    x = np.concatenate([x, x[:1] + 0.25 * np.eye(dim, dtype=x.dtype)])
    results = evaluate(T, x)
    assert {result.dtype for result in results} == {x.dtype}
    y, log_det, jacobian, back, back_log_det = (np.asarray(result, np.float64) for result in results)
    slopes = np.einsum("nkk->nk", jacobian)
    assert not np.triu(jacobian, 1).any() and (slopes > 0).all()
    assert (np.diag(y[-dim:]) > y[0]).all()
    assert_allclose(log_det, np.log(slopes).sum(axis=1), atol=max(1e-6, 1000 * eps))

    sizes = 1 + np.abs(y) + np.einsum("nkj,nj->nk", np.abs(jacobian), np.abs(x))
    allowed = 100 * eps * np.einsum("nkj,nj->nk", np.abs(np.linalg.inv(jacobian)), sizes)
    assert (np.abs(back - x) <= allowed).all()
    assert (np.abs(back_log_det + log_det) <= 10 * allowed.sum(axis=1)).all()


MAPS = {
    "dense": lambda: tm.triangular_map(3, 3),
    "banded": lambda: tm.triangular_map(4, 2, band(4, 1), basis="hermite_functions", rectifier="softplus"),
    "composed": lambda: tm.Compose(
        tm.Affine([0, 1], [[1, 0], [0.5, 2]], lower=True),
        tm.Inverse(tm.triangular_map(2, 2, basis="legendre")),
        tm.Bounded([-20, -np.inf], [30, np.inf]),
    ),
}


@cache
def build(name):
    return MAPS[name]()


@pytest.mark.parametrize(
    ("name", "dtype"), [("dense", np.float64), ("dense", np.float32), ("banded", np.float32), ("composed", np.float64)]
)
@examples(40)
@given(data=st.data())
def test_monotone_invertible_and_with_the_right_log_det(name, dtype, data):
    T = data.draw(near(build(name), 0.125, dtype))
    check_evaluation(T, data.draw(numbers((4, T.dim), 2, dtype)))


@examples(3, phases=[Phase.generate])  # Shrinking would compile hundreds of structures.
@given(triangular_maps(st.integers(2, 3)), DTYPES, st.integers(0, 2**32))
def test_the_same_of_random_structures(T, dtype, seed):
    rng, start = np.random.default_rng(seed), flat(T)
    for _ in range(30):
        S = with_values(T, (start + rng.uniform(-0.3, 0.3, start.shape) / len(start) ** 0.5).astype(dtype))
        check_evaluation(S, rng.uniform(-1.5, 1.5, (4, T.dim)).astype(dtype))


@examples(60)
@given(data=st.data(), dtype=DTYPES)
def test_the_default_map_never_decreases_however_wild(data, dtype):
    T = data.draw(near(build("dense"), 16, dtype))
    x = np.tile(data.draw(numbers(3, 64, dtype)), (7, 1))
    x[:, -1] = np.sort(data.draw(numbers(7, 64, dtype)))
    y, log_det = (np.asarray(result) for result in evaluate(T, x)[:2])
    assert np.isfinite(y).all() and np.isfinite(log_det).all()
    assert (np.diff(y[:, -1]) >= -16 * np.finfo(dtype).eps * np.abs(y[:, -1]).max()).all()


# Densities.

PLANE = tm.triangular_map(2, 3)
BASE = tm.Normal([0.2, -0.1], [[1, 0.4], [0.4, 0.8]])


def law(T):
    return tm.Pushforward(tm.Compose(tm.Inverse(T), tm.Bounded([-np.inf, -50], [np.inf, 60])), BASE)


@jax.jit
def factors(T, x):
    joint = law(T)
    return joint.log_prob(x), joint.marginal(1).log_prob(x[:1]), joint.condition(x[:1]).log_prob(x[1:])


@examples(40)
@given(near(PLANE, 0.25), numbers(2, 3))
def test_a_conditional_is_the_joint_over_the_marginal(T, x):
    joint, marginal, conditional = map(float, factors(T, x))
    assert conditional == pytest.approx(joint - marginal, rel=1e-9, abs=1e-9)


@jax.jit
def mass(T):
    """The trapezoid rule on a grid that is finest near the origin."""
    u = np.linspace(-7, 7, 401)
    nodes, weights = np.sinh(u), np.cosh(u) * (u[1] - u[0])
    density = jnp.exp(tm.Pushforward(tm.Inverse(T), BASE).log_prob(np.stack(np.meshgrid(nodes, nodes), axis=-1)))
    return weights @ density @ weights


@examples(30)
@given(near(PLANE, 0.0625))
def test_densities_integrate_to_1(T):
    assert float(mass(T)) == pytest.approx(1, abs=1e-4)


# Files.


@st.composite
def objects(draw):
    dim, dtype = draw(st.integers(1, 4)), draw(DTYPES)
    identity = tm.Affine(np.zeros(dim), np.eye(dim))
    leaves = st.one_of(
        triangular_maps(st.just(dim)),
        st.builds(lambda lower: tm.Affine(identity.shift, identity.matrix, lower=lower), st.booleans()),
        st.builds(tm.Bounded, numbers(dim, 1), st.sampled_from([2.5, np.inf])),
    )
    grow = lambda maps: (
        st.builds(tm.Inverse, maps) | st.lists(maps, min_size=1, max_size=3).map(lambda m: tm.Compose(*m))
    )
    T = draw(st.recursive(leaves, grow, max_leaves=4))
    obj = draw(st.sampled_from([T, tm.Pushforward(T), {"both": (T, [T])}]))
    batch, rng = draw(st.sampled_from([(), (), (dim,), (2, 1)])), np.random.default_rng(draw(st.integers(0, 2**32)))
    anything = lambda shape: np.frombuffer(rng.bytes(8 * int(np.prod(shape))), dtype)[: np.prod(shape)].reshape(shape)
    return jax.tree.map(lambda leaf: jax.device_put(anything((*batch, *leaf.shape))), obj)


@examples(60)
@given(obj=objects())
def test_save_then_load_keeps_the_structure_and_every_bit(obj, tmp_path_factory):
    tm.save(path := tmp_path_factory.getbasetemp() / "property.npz", obj)
    (found, structure), (leaves, expected) = jax.tree.flatten(tm.load(path)), jax.tree.flatten(obj)
    assert structure == expected
    assert [(a.dtype, a.shape, a.tobytes()) for a in found] == [(a.dtype, a.shape, a.tobytes()) for a in leaves]


XML_OPTIONS = {"rectifier": st.sampled_from(["exp", "square"]), "floor": st.just(0)}


@examples(40)
@given(triangular_maps(st.integers(1, 4), XML_BASES, XML_OPTIONS, contiguous=True))
def test_xml_written_then_read_keeps_the_structure(T):
    tm.save_xml(file := io.BytesIO(), T)
    S = tm.load_xml(io.BytesIO(file.getvalue()))
    assert replace(S.structure, multipliers=()) == T.structure
    assert_array_equal(S.graph, T.graph)
