"""`jax.jit` for the functions that users reach eagerly, where compiling is most of a first call."""

from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

from tmjax.core.devices import on_any_mesh

Function = TypeVar("Function", bound=Callable[..., Any])

# Where XLA still has its older CPU code generator, that compiles the many small kernels of a fit in half the time.
_FAST_COMPILATION = {"xla_cpu_use_fusion_emitters": False}

with jax.ensure_compile_time_eval():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no JAX transformation is under way."""
    return get_opaque_trace_state() == _EAGER


@cache
def _options() -> dict[str, Any]:
    try:
        jax.jit(lambda: None, compiler_options=_FAST_COMPILATION).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _FAST_COMPILATION


def jit(function: Function, static: Sequence[int] = ()) -> Function:
    """Compile a function of positional arguments. Compiler options are allowed only outside any transformation."""
    function = on_any_mesh(function)
    nested = jax.jit(function, static_argnums=static)
    outermost = cache(lambda: jax.jit(function, static_argnums=static, compiler_options=_options()))

    @wraps(function)
    def compiled(*args: Any) -> Any:
        return (outermost() if is_eager() else nested)(*args)

    return cast(Function, compiled)


def jit_static(*static: int) -> Callable[[Function], Function]:
    """`jit` as a decorator, with these arguments static."""
    return partial(jit, static=static)
