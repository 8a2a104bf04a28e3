"""Maps and fitted distributions inside NumPyro models, and NumPyro models as targets."""

from tmjax.core.extras import require

require("numpyro", "tmjax.numpyro")

from tmjax.numpyro.prior import Prior  # noqa: E402
from tmjax.numpyro.target import Target  # noqa: E402
from tmjax.numpyro.transform import Transform  # noqa: E402

__all__ = ["Prior", "Target", "Transform"]
