"""The shapes and option ranges that kernels declare. `contract.kernel` enforces them."""

from collections.abc import Hashable
from typing import Annotated

from annotated_types import Ge, Gt, Le
from jax import Array
from jaxtyping import Bool, Float, Int

Scalar = Float[Array, ""]
Values = Float[Array, "rows"]
Ids = Int[Array, "rows"]
Flags = Bool[Array, "rows"]
Features = Float[Array, "rows features"]
Tokens = Float[Array, "rows tokens"]
TokenIds = Int[Array, "rows tokens"]
TokenMask = Bool[Array, "rows tokens"]
Cells = Float[Array, "*cells"]  # any shape, the same for every such argument
CellMask = Bool[Array, "*cells"]
Spread = Float[Array, "*#cells"]  # the mask's shape, or one value for each row, or one for all

AxisName = Hashable | None

Fraction = Annotated[float, Ge(0), Le(1)]
NonNegative = Annotated[float, Ge(0)]
Positive = Annotated[float, Gt(0)]
Count = Annotated[int, Ge(0)]
