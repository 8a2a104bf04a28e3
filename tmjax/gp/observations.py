"""Checking what a process is conditioned on."""

from typing import Any

import jax
import numpy as np

from tmjax.core.arrays import as_real, check_finite, is_traced
from tmjax.gp.points import as_numbers, on_host
from tmjax.gp.vectors import Vector, as_vectors


def as_observations(observed: Any, y: Any, noise: Any) -> tuple[tuple[Vector, ...], list[Any], list[Any]]:
    """The vectors, the values of each, and the noise: of each vector, or in one piece for them all."""
    vectors, structure = as_vectors(observed, "observed")
    several = not isinstance(observed, Vector)
    places = [""]
    if several:
        paths = jax.tree.leaves_with_path(observed, lambda node: isinstance(node, Vector))
        places = [jax.tree_util.keystr(path) for path, _ in paths]

    def parts(value: Any, name: str) -> list[Any]:
        if isinstance(observed, list | tuple) and isinstance(value, list | tuple):
            value = list(value) if isinstance(observed, list) else tuple(value)
        try:
            return structure.flatten_up_to(value)
        except ValueError as error:
            raise ValueError(f"{name} must have one entry for each of the observed vectors: {error}") from None

    values = [_as_values(part, vector, f"y{place}") for part, vector, place in zip(parts(y, "y"), vectors, places)]
    if several and (isinstance(noise, dict) or (isinstance(noise, list | tuple) and len(noise) == len(vectors))):
        pieces = zip(parts(noise, "noise"), vectors, places)
        return vectors, values, [_as_noise(part, vector.shape, f"noise{place}") for part, vector, place in pieces]
    noise = _as_noise(noise, (sum(vector.size for vector in vectors),) if several else observed.shape, "noise")
    if isinstance(observed, dict) and len(vectors) > 1 and np.ndim(noise):
        raise ValueError("noise is one array, but a dict's vectors have no order. Pass a dict of noises, or lists.")
    return vectors, values, [noise]


def _as_values(y: Any, vector: Vector, name: str) -> Any:
    y = on_host(as_real(y, name))
    if y.shape != vector.shape and not y.size == vector.size == 1:
        raise ValueError(f"{name} has shape {y.shape}, but {vector.shape} was expected: a value for each point.")
    check_finite(y, name)
    return y


def _as_noise(noise: Any, shape: tuple[int, ...], name: str) -> Any:
    """One variance, a variance for each entry, or a covariance."""
    if type(noise) is float and 0 <= noise < np.inf:
        return noise
    noise, n = as_numbers(noise, name), int(np.prod(shape))
    if len(shape) > 1 and np.shape(noise) == shape:
        noise = noise.ravel()
    if np.shape(noise) not in ((), (n,), (n, n)):
        raise ValueError(
            f"{name} has shape {np.shape(noise)}, but must be one variance, {shape} for a variance at each point, "
            f"or a covariance ({n}, {n})."
        )
    if is_traced(noise):
        return noise
    check_finite(noise, name)
    if (lowest := np.min(np.diagonal(noise) if np.ndim(noise) == 2 else noise, initial=0)) < 0:
        raise ValueError(f"{name} holds variances, which must be 0 or more, but the smallest is {lowest:g}.")
    if np.ndim(noise) == 2 and np.abs(noise - noise.T).max(initial=0) > 1e-4 * np.abs(noise).max(initial=0):
        raise ValueError(f"{name} is a matrix, but is not symmetric. Pass the covariance, not a factor of it.")
    return noise
