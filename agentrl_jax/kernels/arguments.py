"""Checking and cleaning a kernel's arguments by their annotations."""

import inspect
import operator
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.kernels.steps import Steps, label

Arguments = dict[str, Any]
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class _Declared(NamedTuple):
    kind: str  # Float, Int or Bool
    dims: tuple[str, ...]


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _rules(annotation: Any) -> Iterator[tuple[Callable[[Any, Any], bool], Any, str]]:
    """What an option's value must satisfy: a test, its second argument, and the words for it."""
    for option in _alternatives(annotation):
        if get_origin(option) is Literal:
            yield (lambda value, choices: value in choices), get_args(option), "one of"
        for limit in get_args(option)[1:] if get_origin(option) is Annotated else ():
            yield from (
                (getattr(operator, key), getattr(limit, key), x) for key, x in _BOUNDS.items() if hasattr(limit, key)
            )


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self.signature = inspect.signature(function, eval_str=True)
        self.parameters = self.signature.parameters
        self.rules = {name: list(_rules(parameter.annotation)) for name, parameter in self.parameters.items()}
        self.declared = {
            name: _Declared(option.dtype.__name__, tuple(option.dim_str.split()))
            for name, parameter in self.parameters.items()
            for option in _alternatives(parameter.annotation)
            if hasattr(option, "dim_str")
        }

    def bind(self, args: tuple, kwargs: Arguments) -> tuple[Arguments, tuple]:
        """Checked arguments: those to trace (arrays and floats), and the static rest as (name, type, value)."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        bound.apply_defaults()
        bound.arguments.pop("axis_name", None)
        arrays, options = {}, []
        for name, value in bound.arguments.items():
            if name in self.declared and value is not None:
                arrays[name] = self._array(name, value)
            elif isinstance(value, Steps | jax.Array | np.ndarray):
                arrays[name] = value
            else:
                value = self._option(name, value)
                if isinstance(value, float):
                    arrays[name] = value
                else:
                    options.append((name, type(value), value))
        self._check_shapes(arrays)
        return arrays, tuple(options)

    def _array(self, name: str, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        if type(value) in (int, float) and self.declared[name].kind == "Float":
            return float(self._option(name, value))  # as a Python number, it takes the other arrays' precision
        if self.declared[name] == ("Int", ("rows",)) and name.endswith("ids") and np.ndim(value) == 1:
            return label(value)  # JAX has no strings, and would narrow 64-bit ids until they collide
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            raise TypeError(f"{self.name}: {name} must be an array of numbers, not {type(value).__name__}")
        return array

    def _option(self, name: str, value: Any) -> Any:
        if self.parameters[name].annotation is Steps:
            raise TypeError(f"{self.name}: {name} must be Steps (see Steps.from_rows), not {type(value).__name__}")
        value = value.item() if isinstance(value, np.generic) else value
        for holds, bound, words in self.rules[name] if value is not None else ():
            if not holds(value, bound):
                raise ValueError(f"{self.name}: {name} must be {words} {bound}, not {value!r}")
        return value

    def _check_shapes(self, arrays: Arguments) -> None:
        seen: dict[str, tuple[Any, str]] = {}

        def match(name: str, shape: tuple[int, ...], dims: tuple[str, ...]) -> None:
            sizes = [shape] if dims == ("*cells",) else shape
            if len(sizes) != len(dims):
                raise ValueError(f"{self.name}: {name} must have shape [{', '.join(dims)}], not {list(shape)}")
            for dim, size in zip(dims, sizes, strict=True):
                expected, other = seen.setdefault(dim, (size, f"{name} has {list(shape)}"))
                if size != expected:
                    raise ValueError(f"{self.name}: {name} has shape {list(shape)}, but {other}")

        spread = []
        for name, value in arrays.items():
            if isinstance(value, Steps):
                for column, x in value.named_columns().items():
                    match(f"{name}.{column}", np.shape(x)[: 1 if column in value.columns else None], ("rows",))
            elif name not in self.declared:
                if np.ndim(value):
                    match(name, np.shape(value)[:1], ("rows",))
            elif self.declared[name].dims == ("*#cells",):
                spread.append(name)
            else:
                match(name, np.shape(value), self.declared[name].dims)
        for name in spread:
            shape, full = np.shape(arrays[name]), np.shape(arrays["mask"])
            if shape not in ((), full[:1], full, full[:1] + (1,) * (len(full) - 1)):
                raise ValueError(f"{self.name}: {name} has shape {list(shape)}, but mask has {list(full)}")

    def clean(self, arrays: Arguments, grad: str) -> Arguments:
        """Traced arguments in their working dtypes, with 0 in masked cells."""
        arrays = {name: x if name == grad else jax.lax.stop_gradient(x) for name, x in arrays.items()}
        mask = arrays["mask"].astype(bool) if "mask" in arrays else None
        tables = [x.mask.astype(bool) for x in arrays.values() if isinstance(x, Steps)]
        real_rows = tables[0] if tables else None
        if mask is not None and tables:
            mask &= _expand(tables[0], mask.ndim)
        elif mask is not None:
            real_rows = mask.any(axis=tuple(range(1, mask.ndim)))

        def prepare(name: str, x: Any) -> Any:
            if isinstance(x, Steps):
                return jax.tree.map(lambda column: _blank(_widen(column), x.mask.astype(bool)), x)
            if name == "mask":
                return mask
            if name not in self.declared:
                return _widen(x)
            kind, dims = self.declared[name]
            if kind != "Float":
                return x.astype(bool) if kind == "Bool" else x
            x = _widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
            cells = self.declared["mask"].dims if "mask" in self.declared else ()
            if mask is not None and (dims == ("*#cells",) or (cells and dims[: len(cells)] == cells)):
                return _blank(_expand(x, mask.ndim), mask)
            return _blank(x, real_rows)

        return {name: prepare(name, x) for name, x in arrays.items()}


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 else x


def _expand(x: jax.Array, ndim: int) -> jax.Array:
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def _blank(x: jax.Array, keep: jax.Array | None) -> jax.Array:
    if keep is None or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return jnp.where(_expand(keep, x.ndim), x, 0)
