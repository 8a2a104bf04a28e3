"""The contract that every map meets."""

import abc
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.core.arrays import as_points, as_real, promote
from tmjax.core.chunks import map_points
from tmjax.core.jit import jit, jit_static
from tmjax.core.module import Module


class Map(Module):
    """An invertible function of R^dim, whose pytree leaves are its coefficients.

    The public methods take points of shape ``(..., dim)``. A subclass gives `dim`, and states its formula for one
    point in `forward_point`. It may also give `log_det_point`, which is otherwise found by autodiff, and
    `inverse_point`. A map that gains from seeing a whole chunk of points replaces `push` and `pull`.

    Outside a map's domain or image, the point returned is NaN and the log-determinant is -inf. Where the input is
    NaN or a solve failed, both are NaN.
    """

    if TYPE_CHECKING:

        @property
        def dim(self) -> int: ...

    else:
        dim: eqx.AbstractVar[int]

    def __call__(self, x: Any) -> Array:
        """T(x)."""
        return _evaluate(self, as_points(x, self.dim, "x"), "push", 0)

    def forward(self, x: Any) -> Array:
        """T(x)."""
        return self(x)

    def log_det(self, x: Any) -> Array:
        """log |det T'(x)|, of shape ``(...)``."""
        return _evaluate(self, as_points(x, self.dim, "x"), "push", 1)

    def forward_and_log_det(self, x: Any) -> tuple[Array, Array]:
        """T(x) and log |det T'(x)|."""
        return _evaluate(self, as_points(x, self.dim, "x"), "push", None)

    def inverse(self, y: Any) -> Array:
        """The x with T(x) = y."""
        return _evaluate(self, as_points(y, self.dim, "y"), "pull", 0)

    def inverse_and_log_det(self, y: Any) -> tuple[Array, Array]:
        """The x with T(x) = y, and the log-determinant of the inverse, -log |det T'(x)|."""
        return _evaluate(self, as_points(y, self.dim, "y"), "pull", None)

    def in_image(self, y: Any) -> Array:
        """Whether y is a value of T. A solve that failed does not show that it is not."""
        y = as_points(y, self.dim, "y")
        return (self.inverse_and_log_det(y)[1] != -jnp.inf) & jnp.isfinite(y).all(axis=-1)

    def jacobian(self, x: Any) -> Array:
        """T'(x), of shape ``(..., dim, dim)``; entry [k, j] is the derivative of output k by input j."""
        return _jacobian(self, as_points(x, self.dim, "x"))

    @property
    def coefficients(self) -> Array:
        """All the leaves, as one flat vector."""
        batch = self.batch_shape
        flat = [leaf.reshape(*batch, -1) for leaf in promote(jax.tree.leaves(self))]
        return jnp.concatenate(flat, axis=-1) if flat else jnp.zeros(0)

    def with_coefficients(self, coefficients: Any) -> Self:
        """The same map with other coefficients, in the order of `coefficients`. It takes on their dtype."""
        self.check_single()
        flat = jnp.asarray(as_real(coefficients, "coefficients"))
        leaves, structure = jax.tree.flatten(self)
        ends = np.cumsum([0, *(leaf.size for leaf in leaves)])
        if flat.shape != (ends[-1],):
            raise ValueError(f"coefficients has shape {flat.shape}, but this map takes ({ends[-1]},).")
        return structure.unflatten([flat[a:b].reshape(leaf.shape) for a, b, leaf in zip(ends, ends[1:], leaves)])

    # What a subclass states.

    @abc.abstractmethod
    def forward_point(self, x: Array) -> Array:
        """T(x) for one point."""

    def log_det_point(self, x: Array) -> Array:
        """log |det T'(x)| for one point."""
        return jnp.linalg.slogdet(jax.jacfwd(self.forward_point)(x))[1]

    def inverse_point(self, y: Array) -> Array:
        """The x with T(x) = y for one point."""
        raise NotImplementedError

    def push(self, x: Array) -> tuple[Array, Array]:
        """`forward_and_log_det` for a chunk ``(n, dim)`` that has the dtype of the coefficients."""
        return jax.vmap(self.forward_point)(x), jax.vmap(self.log_det_point)(x)

    def pull(self, y: Array) -> tuple[Array, Array]:
        """`inverse_and_log_det` for a chunk."""
        x = jax.vmap(self.inverse_point)(y)
        return x, jnp.where(jnp.isnan(x).any(axis=1), jnp.nan, -jax.vmap(self.log_det_point)(x))

    @property
    def width(self) -> int:
        """Roughly how many numbers the evaluation of one point holds at once. It sets the size of a chunk."""
        return self.dim**2

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `jax.vmap` has added to the coefficients."""
        return ()

    def check_single(self) -> None:
        """Raise if this is a stack of maps."""
        if self.batch_shape:
            raise ValueError(
                f"This is a stack of maps of shape {self.batch_shape}, as jax.vmap returns. Pick one with "
                "jax.tree.map(lambda a: a[i], T), or use them all with jax.vmap(lambda T: T(x))(T)."
            )

    # What triangular maps add, for conditioning.

    def leading(self, count: int) -> "Map":
        """The map of the first `count` coordinates alone."""
        raise self._not_triangular()

    def given(self, head: Array) -> "Map":
        """The map of the remaining coordinates, when the leading inputs are held at `head`."""
        raise self._not_triangular()

    def _not_triangular(self) -> Exception:
        return ValueError(
            f"Conditionals and marginals need a lower-triangular map, and this {type(self).__name__} is not one. "
            "Fit a triangular_map, with the coordinates to condition on first."
        )

    # What a fit uses.

    @property
    def is_dense(self) -> bool:
        """Whether every output may depend on every earlier input, so that mixing coordinates costs no sparsity."""
        return True

    def prepare(self, x: Array) -> Any:
        """What a fit that starts from this map can work out once about a chunk of points that stays fixed."""
        return None

    def push_relaxed(self, x: Array, weights: Array, prepared: Any, slack: Array) -> tuple[Array, Array, Array]:
        """`push` as a fit sees it: the points, a stand-in for their log-determinants, and its excess over them.

        A map whose log-determinant would trap an optimiser smooths it, by less as `slack` falls to 0. `prepared` is
        the result of `prepare`, or `None`.
        """
        y, log_det = self.push(x)
        return y, log_det, jnp.zeros_like(log_det)


class ChunkMap(Map):
    """A map that states its formulas for a chunk of points, in `push` and `pull`."""

    def forward_point(self, x: Array) -> Array:
        return self.push(x[None])[0][0]


def check_map(T: Any, name: str) -> None:
    """Raise unless `T` is a single map."""
    if not isinstance(T, Map):
        raise TypeError(
            f"{name} must be a tmjax Map, such as triangular_map(dim, degree), but is a {type(T).__name__}."
        )
    T.check_single()


@jit_static(2, 3)
def _evaluate(T: Map, points: Array, direction: str, part: int | None) -> Any:
    T.check_single()
    T, points = promote((T, points))

    def evaluate(chunk: Array) -> Any:
        both = getattr(T, direction)(chunk)
        return both if part is None else both[part]

    return map_points(evaluate, points, T.width)


@jit
def _jacobian(T: Map, points: Array) -> Array:
    T.check_single()
    T, points = promote((T, points))

    def evaluate(chunk: Array) -> Array:  # Rows are independent, so one shift of them all gives each one's Jacobian.
        return jax.jacfwd(lambda shift: T.push(chunk + shift[None])[0])(jnp.zeros(T.dim, chunk.dtype))

    return map_points(evaluate, points, T.width * T.dim)
