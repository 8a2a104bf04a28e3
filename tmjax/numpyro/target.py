"""A NumPyro model as a log-density of one flat vector."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import MaskedDistribution, biject_to
from numpyro.infer import init_to_feasible
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn

from tmjax.core.arrays import as_points, as_real
from tmjax.core.extras import default_promotion
from tmjax.core.jit import is_eager
from tmjax.core.tracing import trace


class Target:
    """The posterior of ``model(*args, **kwargs)``, as a log-density that any fit or sampler takes.

    A point holds the latent sites in the model's order, each carried to all of space by NumPyro's own bijection for
    its constraint. The log-density includes their Jacobians and every constant, so its integral is the evidence.
    `numpyro.param` sites keep their initial values. Each fit runs the model afresh, and its arguments may be traced.

    Attributes:
        dim: the number of unconstrained coordinates.
        slices: the coordinates of each latent site.
    """

    def __init__(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model, which is a function, but is a {type(model).__name__}.")
        self.model, self.args, self.kwargs = model, args, kwargs
        self._free: dict[str, tuple[int, ...]] = {}
        self._constrained: dict[str, tuple[int, ...]] = {}
        trace(self._find_sites, name="model")
        ends = [0, *accumulate(map(math.prod, self._free.values()))]
        self.slices = {name: slice(*span) for name, span in zip(self._free, pairwise(ends))}
        self.dim = ends[-1]
        if not self.dim:
            raise ValueError("The model has no latent sites: every numpyro.sample in it has obs=. Leave one out.")

    def __call__(self, x: Any) -> Array:
        """The log-density at unconstrained points ``(..., dim)``."""
        return _at_points(self._log_density, self._as_points(x))

    def constrain(self, x: Any) -> dict[str, Array]:
        """The latent and deterministic sites at unconstrained points ``(..., dim)``, by name."""
        return dict(_at_points(self._constrain, self._as_points(x)))

    def unconstrain(self, values: Mapping[str, Any]) -> Array:
        """The points ``(..., dim)`` at which the latent sites have these values, such as the samples of an MCMC run."""
        if missing := [name for name in self._free if name not in values]:
            raise ValueError(f"values must hold every latent site, but lacks {', '.join(map(repr, missing))}.")
        arrays = {name: as_real(values[name], f"values[{name!r}]") for name in self._free}
        first = next(iter(arrays))
        batch = arrays[first].shape[: max(arrays[first].ndim - len(self._constrained[first]), 0)]
        for name, array in arrays.items():
            if array.shape != (shape := batch + self._constrained[name]):
                raise ValueError(f"values[{name!r}] has shape {array.shape}, but {shape} was expected.")
        rows = [array.reshape(*batch, math.prod(self._constrained[name])) for name, array in arrays.items()]
        with default_promotion():
            return _at_points(self._unconstrain, jnp.concatenate(rows, axis=-1))

    def __repr__(self) -> str:
        return f"Target({getattr(self.model, '__name__', 'model')}, dim={self.dim}, sites={list(self._free)})"

    def _find_sites(self) -> None:
        """Note the shapes of the sites. The model is only traced, so its key yields no numbers."""
        feasible = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=init_to_feasible)
        with _apart():
            sites = handlers.trace(feasible).get_trace(*self.args, **self.kwargs)
            for name, site in sites.items():
                _check_site(name, site)
                if site["type"] == "deterministic" or _is_latent(site):
                    self._constrained[name] = jnp.shape(site["value"])
                if _is_latent(site):
                    self._free[name] = tuple(biject_to(site["fn"].support).inverse_shape(self._constrained[name]))

    def _as_points(self, x: Any) -> Array:
        x = as_real(x, "x")
        if x.ndim == 1 and len(x) != self.dim:
            raise ValueError(
                f"The model has {self.dim} unconstrained coordinates, but was given a point with {len(x)}. "
                "Build the map and the rule with dim=target.dim."
            )
        return jnp.asarray(as_points(x, self.dim, "x"))

    def _log_density(self, x: Array) -> Array:
        model = handlers.trace(self.model)
        with _apart():
            value = -potential_energy(model, self.args, self.kwargs, _split(x, self._free))
        for site in model.trace.values():  # NumPyro's validation takes a NaN to be outside the support.
            if site["type"] == "sample" and not _is_masked(site["fn"]):
                value = jnp.where((value == -jnp.inf) & jnp.isnan(site["value"]).any(), jnp.nan, value)
        return value

    def _constrain(self, x: Array) -> OrderedDict[str, Array]:
        with _apart():
            values = constrain_fn(self.model, self.args, self.kwargs, _split(x, self._free), return_deterministic=True)
        return OrderedDict((name, jnp.asarray(values[name])) for name in self._constrained)

    def _unconstrain(self, row: Array) -> Array:
        values = _split(row, {name: self._constrained[name] for name in self._free})
        with _apart():
            free = unconstrain_fn(self.model, self.args, self.kwargs, values)
            return jnp.concatenate([jnp.ravel(free[name]) for name in self._free])


@contextmanager
def _apart() -> Iterator[None]:
    """Run a model unseen by any other that is running."""
    with handlers.block(), default_promotion():
        yield


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _is_masked(distribution: Any) -> bool:
    inner = getattr(distribution, "base_dist", None)
    return isinstance(distribution, MaskedDistribution) or (inner is not None and _is_masked(inner))


def _check_site(name: str, site: dict[str, Any]) -> None:
    if _is_latent(site) and site["fn"].support.is_discrete:
        raise ValueError(
            f"The latent site {name!r} is discrete, but a map needs continuous variables. Give it obs=, or sum it out "
            "of the model, for example with numpyro.distributions.MixtureSameFamily."
        )
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(f"The plate {name!r} subsamples, which makes the log-density random. Remove subsample_size.")


def _split(x: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    spans = pairwise([0, *accumulate(map(math.prod, shapes.values()))])
    return {name: x[start:stop].reshape(shape) for (name, shape), (start, stop) in zip(shapes.items(), spans)}


def _at_points(function: Callable[[Array], Any], x: Array) -> Any:
    if x.ndim == 1 and not is_eager():
        return function(x)
    return trace(function, jax.ShapeDtypeStruct(x.shape[-1:], x.dtype), name="model").at_points(x)
