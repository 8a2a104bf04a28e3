"""Every public operation as a function of a size, on shapes that no other benchmark uses."""

import io
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import peer_transportmaps


class Operation(NamedTuple):
    """`prepare(tm, n)` gives a function and its arguments. `peer(n)` gives a peer's call for the same work."""

    prepare: Callable
    small: int
    large: int
    kind: str = "point"  # "point" and "fit" run under jit too; "host" and "search" do not
    peer: tuple[str, Callable] | None = None


def key():
    import jax

    return jax.random.key(3)


def rows(n, dim=7):
    """Skewed, dependent columns."""
    z = np.random.default_rng(3).normal(size=(n, dim))
    return z + 0.3 * np.roll(z, 1, axis=1) ** 2 * (np.arange(dim) > 0)


def shaken(tm, sparse):
    T = tm.triangular_map(40, 3, np.tri(40) > np.tri(40, k=-3)) if sparse else tm.triangular_map(7, 3)
    return T.with_coefficients(T.coefficients + 0.01 * np.random.default_rng(3).normal(size=T.coefficients.shape))


def on_map(call, sparse=False):
    return lambda tm, n: (call, T := shaken(tm, sparse), rows(n, T.dim))


def on_law(call, sparse=False):
    return lambda tm, n: (lambda law, x: call(law, x), tm.Pushforward(T := shaken(tm, sparse)), rows(n, T.dim))


def conditional(tm, n):
    law = tm.Pushforward(shaken(tm, False))
    return lambda law, head, x: law.condition(head).log_prob(x), law, rows(1, 3)[0], rows(n, 4)


def drawing(sparse):
    return lambda tm, n: (lambda law, key: law.sample(key, n), tm.Pushforward(shaken(tm, sparse)), key())


def swirl(x):
    import jax.numpy as jnp

    return x + 0.4 * jnp.sin(jnp.roll(x, 1))


def ridge(x):
    return -(x[0] ** 2) / 2 - ((x[1:] - 0.3 * x[:-1] ** 2 / (1 + 0.1 * x[:-1] ** 2)) ** 2).sum() / 2


def density_fit(optimizer=None, **options):
    def prepare(tm, n):
        T, chosen = tm.triangular_map(3, 2), {"optimizer": optimizer, "progress": False, **options}
        return lambda rule: tm.fit_density(T, ridge, rule, **chosen), tm.quadrature.sobol(key(), 3, n)

    return prepare


def sample_fit(sparse):
    def prepare(tm, n):
        S = tm.triangular_map(20, 2, np.eye(20, k=-1, dtype=bool)) if sparse else tm.triangular_map(4, 3)
        return lambda x: tm.fit_samples(S, x, progress=False), rows(n, S.dim)

    return prepare


def monge(tm, n):
    T, options = tm.NeuralMap(key(), 3, (24, 24)), {"steps": n, "batch_size": 100, "progress": False}
    return lambda key, x: tm.fit_monge(key, T, x, 2 * x[::-1] + 1, **options), key(), rows(2000, 3)


def sampler(name):
    def prepare(tm, n):
        law = tm.fit_density(tm.triangular_map(3, 2), ridge, tm.quadrature.gauss_hermite(3, 7)).distribution
        return lambda key, law: getattr(tm, name)(key, law, ridge, n), key(), law

    return prepare


def process(call):
    def prepare(tm, n):
        def ask(x, y, at):
            f, g = tm.gp.process("f", tm.gp.Matern52(3.0)), tm.gp.process("g", 0.2 * tm.gp.Matern32(0.4))
            return call(tm.gp.condition((f + g)(x), y, 0.01), f(at))

        return ask, np.linspace(0, 30, 150), np.sin(np.linspace(0, 30, 150)), np.linspace(0, 31, n)

    return prepare


def grid(tm, n):
    axes = (np.linspace(-7, 7, round(n**0.5)),) * 2
    return lambda law: tm.grid.density(law, axes).values, tm.Pushforward(tm.FunctionMap(swirl, 2))


def banded(tm, n, **options):
    return tm.triangular_map(n, 3, np.eye(n, k=-1, dtype=bool), **options)


def files(write, read=None):
    def prepare(tm, n):
        plain = {"basis": tm.basis.Hermite(normalization="weight"), "rectifier": "square", "floor": 0}
        options = plain if "xml" in write else {}
        T, folder = banded(tm, n, **options), tempfile.TemporaryDirectory()
        getattr(tm, write)(path := Path(folder.name) / "map", T)
        return (lambda folder=folder: getattr(tm, read)(path) if read else getattr(tm, write)(path, T),)

    return prepare


def picture(draw):
    def prepare(tm, n):
        import matplotlib.pyplot as plt

        plt.switch_backend("Agg")

        def call(x=rows(n, 3)):  # noqa: B008
            np.ravel(draw(tm, x))[0].figure.savefig(io.BytesIO())
            plt.close("all")

        return (call,)

    return prepare


def transportmaps(work):
    return "TransportMaps", lambda n: peer_transportmaps.evaluation(work, 7, 3, n)


def scipy_sobol(n):
    from scipy.stats import qmc

    warnings.simplefilter("ignore")  # It prefers a power of 2.

    return lambda: qmc.MultivariateNormalQMC(np.zeros(7), rng=0).random(n)


def ott_divergence(n):
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence

    call, x = jax.jit(lambda x: sinkhorn_divergence(PointCloud, x, 1 - x, epsilon=1.0)[0]), rows(n)
    return lambda: call(x)


def tinygp_variance(n):
    import jax
    from tinygp import GaussianProcess, kernels

    x, at, f = np.linspace(0, 30, 150), np.linspace(0, 31, n), kernels.Matern52(3.0)
    model = lambda x: GaussianProcess(f + 0.2 * kernels.Matern32(0.4), x, diag=0.01)
    call = jax.jit(lambda x, y, at: model(x).condition(y, at, kernel=f).gp.variance)
    return lambda: call(x, np.sin(x), at)


MILLION = 10**6
OPERATIONS = {
    "build, dense": Operation(lambda tm, n: (lambda: tm.triangular_map(round((6 * n) ** 0.25), 3),), 10, 10**6, "host"),
    "build, banded": Operation(lambda tm, n: (lambda: banded(tm, n),), 3, 3000, "host"),
    "forward": Operation(on_map(lambda T, x: T.forward_and_log_det(x)), 1, MILLION, peer=transportmaps("forward")),
    "forward, sparse": Operation(on_map(lambda T, x: T.forward_and_log_det(x), True), 1, MILLION),
    "inverse": Operation(on_map(lambda T, x: T.inverse(x)), 1, MILLION, peer=transportmaps("inverse")),
    "inverse, sparse": Operation(on_map(lambda T, x: T.inverse(x), True), 1, MILLION // 10),
    "jacobian": Operation(on_map(lambda T, x: T.jacobian(x)), 1, MILLION),
    "jacobian, sparse": Operation(on_map(lambda T, x: T.jacobian(x), True), 1, 10_000),
    "sample": Operation(drawing(False), 1, MILLION),
    "log_prob": Operation(on_law(lambda law, x: law.log_prob(x)), 1, MILLION),
    "condition": Operation(conditional, 1, MILLION),
    "pullback": Operation(lambda tm, n: (tm.pullback(shaken(tm, False), ridge), rows(n)), 1, MILLION),
    "sample_loss": Operation(lambda tm, n: (tm.sample_loss, shaken(tm, False), rows(n)), 1, MILLION),
    "FunctionMap inverse": Operation(lambda tm, n: (tm.FunctionMap(swirl, 3).inverse, rows(n, 3)), 1, MILLION),
    "NeuralMap log_det": Operation(lambda tm, n: (tm.NeuralMap(key(), 3, (24,)).log_det, rows(n, 3)), 1, MILLION),
    "gauss_hermite": Operation(
        lambda tm, n: (lambda: tm.quadrature.gauss_hermite(3, round(n ** (1 / 3))),), 8, MILLION, "host"
    ),
    "smolyak": Operation(lambda tm, n: (lambda: tm.quadrature.smolyak(round((n / 2) ** 0.5), 2),), 8, 20_000, "host"),
    "sobol": Operation(
        lambda tm, n: (lambda key: tm.quadrature.sobol(key, 7, n), key()), 8, 2**20, "host", ("SciPy", scipy_sobol)
    ),
    "latin_hypercube": Operation(
        lambda tm, n: (lambda key: tm.quadrature.latin_hypercube(key, 7, n), key()), 8, MILLION, "host"
    ),
    "fit_samples": Operation(sample_fit(False), 300, MILLION, "fit"),
    "fit_samples, sparse": Operation(sample_fit(True), 300, MILLION // 10, "fit"),
    "fit_density": Operation(density_fit(), 256, 2**17, "fit"),
    **{
        f"fit_density, {name}": Operation(density_fit(name, max_steps=300), 256, 2**13, "fit")
        for name in ("lbfgs", "newton_cg", "cg", "gradient_descent", "nelder_mead", "adam")
    },
    "fit_monge": Operation(monge, 10, 2000, "fit"),
    "adapt_samples": Operation(lambda tm, n: (tm.adapt_samples, key(), rows(n, 4)), 300, 30_000, "search"),
    "importance_sample": Operation(sampler("importance_sample"), 1000, MILLION, "fit"),
    "independence_metropolis": Operation(sampler("independence_metropolis"), 1000, MILLION // 4, "fit"),
    "sinkhorn_divergence": Operation(
        lambda tm, n: (lambda x: tm.sinkhorn_divergence(x, 1 - x, epsilon=1.0), rows(n)),
        *(30, 3000, "fit", ("OTT", ott_divergence)),
    ),
    "monge_gap": Operation(lambda tm, n: (lambda x: tm.monge_gap(x, x**2, epsilon=1.0), rows(n)), 30, 3000, "fit"),
    "gp variance": Operation(process(lambda post, f: post.variance(f)), 1, 50_000, "fit", ("tinygp", tinygp_variance)),
    "gp sample": Operation(process(lambda post, f: post.sample(key(), f)), 1, 2000, "fit"),
    "grid density": Operation(grid, 900, MILLION, "host"),
    "save": Operation(files("save"), 3, 3000, "host"),
    "load": Operation(files("save", "load"), 3, 3000, "host"),
    "save_xml": Operation(files("save_xml"), 3, 1000, "host"),
    "load_xml": Operation(files("save_xml", "load_xml"), 3, 1000, "host"),
    "plot marginals": Operation(picture(lambda tm, x: tm.plot.marginals(x)), 100, MILLION, "host"),
    "plot contours": Operation(picture(lambda tm, x: tm.plot.contours(ridge, x[:, :2])), 100, MILLION, "host"),
}
