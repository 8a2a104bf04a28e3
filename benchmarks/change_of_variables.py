"""The density of u = f(x) on a 241 x 201 grid: exactly, and by SciPy's griddata from a warped grid.

Run it with ``python -m benchmarks.change_of_variables``.
"""

import numpy as np

from benchmarks.harness import header, measure, row, verdict

MEAN, COV = np.array([2.0, 1.0]), np.array([[9.0, -2.0], [-2.0, 4.0]])
AXES = np.linspace(-12, 12, 241), np.linspace(-10, 10, 201)
GRID = np.stack(np.meshgrid(*AXES, indexing="ij"), axis=-1)


def shift(x):
    return 0.9 * np.stack([np.sin(x[..., 1]), np.cos(x[..., 0])], axis=-1)


def density_at_image(x):
    """The density of u at f(x)."""
    from scipy.stats import multivariate_normal

    return multivariate_normal(MEAN, COV).pdf(x) / (1 + 0.81 * np.cos(x[..., 1]) * np.sin(x[..., 0]))


def truth():
    """The shift is a contraction, so repeating x = u - shift(x) finds the preimages with no Newton step."""
    x = GRID
    for _ in range(400):
        x = GRID - shift(x)
    return density_at_image(x)


def with_tmjax():
    import jax.numpy as jnp

    import tmjax as tm

    def f(x):
        return x + 0.9 * jnp.stack([jnp.sin(x[1]), jnp.cos(x[0])])

    base = tm.Normal(MEAN, COV)
    return lambda: tm.grid.density(tm.Pushforward(tm.FunctionMap(f, 2), base), AXES).values, np.asarray


def with_griddata(method):
    import scipy.stats  # noqa: F401  imported before the clock starts
    from scipy.interpolate import griddata

    def call():
        return griddata((GRID + shift(GRID)).reshape(-1, 2), density_at_image(GRID).ravel(), GRID, method, fill_value=0)

    return call, np.asarray


def main():
    exact, ours = truth(), measure(with_tmjax)
    routes = {"tmjax": ours} | {f"griddata, {method}": measure(with_griddata, method) for method in ("linear", "cubic")}
    header("Route", "Cold (s)", "Warm (ms)", "Largest error / peak")
    for name, timing in routes.items():
        row(name, timing.cold, 1e3 * timing.warm, float(np.abs(timing.answer - exact).max() / exact.max()))
    print(f"\nUnder 50 ms warm: {verdict(ours.warm < 0.05)}. Under 2 s cold: {verdict(ours.cold < 2)}.")


if __name__ == "__main__":
    main()
