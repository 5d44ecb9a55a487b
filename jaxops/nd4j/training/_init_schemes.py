"""ND4J's weight schemes, over `jaxops.init`.

A constructor takes the memory order, which has no effect here, and then the fans that the scheme
needs. `Nd4j.getRandom().setSeed` makes the draws repeatable.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxops import init
from jaxops.graph.ir._values import canonical
from jaxops.nd4j._errors import IllegalArgumentException, blaming
from jaxops.nd4j._java import Builder, JavaEnum, is_array, numbers, take
from jaxops.nd4j._random import RANDOM
from jaxops.nd4j._types import DataType, as_array, is_dtype


class WeightInit(JavaEnum):
    """What a scheme's `type()` gives."""

    DISTRIBUTION, ZERO, ONES, SIGMOID_UNIFORM, NORMAL, LECUN_NORMAL, UNIFORM, XAVIER = range(8)
    XAVIER_UNIFORM, XAVIER_FAN_IN, XAVIER_LEGACY, RELU, RELU_UNIFORM, IDENTITY = range(8, 14)
    LECUN_UNIFORM, VAR_SCALING_NORMAL_FAN_IN, VAR_SCALING_NORMAL_FAN_OUT = range(14, 17)
    VAR_SCALING_NORMAL_FAN_AVG, VAR_SCALING_UNIFORM_FAN_IN = range(17, 19)
    VAR_SCALING_UNIFORM_FAN_OUT, VAR_SCALING_UNIFORM_FAN_AVG, SUPPLIED = range(19, 22)


class WeightInitScheme:
    """The base of the schemes."""

    _type: ClassVar[WeightInit]
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *arguments: Any, order: str = "c", **fields: Any) -> None:
        rest = list(arguments)
        self._order = take(rest, str, order)
        self._given = dict(zip(self._fields, rest)) | fields
        if len(rest) > len(self._fields) or self._given.keys() != set(self._fields):
            raise IllegalArgumentException(
                f"{type(self).__name__} takes ({', '.join(['order', *self._fields])})."
            )

    @classmethod
    def builder(cls) -> Any:
        """A builder with `order` and the constructor's other arguments."""
        return Builder(["order", *cls._fields], cls)

    def order(self) -> str:
        return self._order

    def type(self) -> WeightInit:
        return self._type

    def create(self, *arguments: Any) -> Any:
        """Draws an array of `([dataType,] shape...)`, or with `(shape, view)` into a NumPy view."""
        rest = list(arguments)
        dtype = take(rest, is_dtype)
        view = rest.pop() if len(rest) == 2 and np.ndim(rest[0]) and is_array(rest[1]) else None
        dtype = DataType(dtype or getattr(view, "dtype", np.float32)).dtype
        with blaming(type(self).__name__):
            array = self._draw(RANDOM._key(), tuple(numbers(rest)), canonical(dtype))
            if not isinstance(view, np.ndarray):
                return array
            view[...] = np.ravel(array, self._order.upper()).reshape(
                view.shape, order=self._order.upper()
            )
            return view.reshape(array.shape, order=self._order.upper())

    def _draw(self, key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> Any:
        fans = {f"fan_{name[3:].lower()}": value for name, value in self._given.items()}
        return getattr(init, self._type.name.lower())(key, shape, dtype, **fans)


class ConstantInitScheme(WeightInitScheme):
    """The value `constant` everywhere. As in ND4J, its `type()` is ZERO."""

    _type, _fields = WeightInit.ZERO, ("constant",)

    def _draw(self, key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> Any:
        return init.constant(self._given.get("constant", 0))(key, shape, dtype)


class ZeroInitScheme(ConstantInitScheme):
    """Zeros."""

    _fields = ()


class OneInitScheme(WeightInitScheme):
    """Ones."""

    _type = WeightInit.ONES


class IdentityInitScheme(WeightInitScheme):
    """The identity, for a square matrix."""

    _type = WeightInit.IDENTITY


class DistributionInitScheme(WeightInitScheme):
    """Draws from a function of `(key, shape)`, or from an object with `sample(shape)`."""

    _type, _fields = WeightInit.DISTRIBUTION, ("distribution",)

    def _draw(self, key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> Any:
        law = self._given["distribution"]
        sample: Callable[..., Any] = (
            (lambda _, shape: law.sample(shape)) if hasattr(law, "sample") else law
        )
        return init.distribution(sample)(key, shape, dtype)


class NDArraySupplierInitScheme(WeightInitScheme):
    """An array, or what a function without arguments returns, whatever shape is asked for."""

    _type, _fields = WeightInit.SUPPLIED, ("supplier",)

    def _draw(self, key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> Any:
        supplier = self._given["supplier"]
        return as_array(supplier() if callable(supplier) else supplier)


_IN, _OUT, _BOTH = ("fanIn",), ("fanOut",), ("fanIn", "fanOut")


class UniformInitScheme(WeightInitScheme):
    """Uniform within ±1/√fanIn."""

    _type, _fields = WeightInit.UNIFORM, _IN


class XavierInitScheme(WeightInitScheme):
    """Normal, with variance 2/(fanIn + fanOut)."""

    _type, _fields = WeightInit.XAVIER, _BOTH


class XavierUniformInitScheme(WeightInitScheme):
    """Uniform within ±√(6/(fanIn + fanOut))."""

    _type, _fields = WeightInit.XAVIER_UNIFORM, _BOTH


class XavierFanInInitScheme(WeightInitScheme):
    """Normal, with variance 1/fanIn."""

    _type, _fields = WeightInit.XAVIER_FAN_IN, _IN


class ReluInitScheme(WeightInitScheme):
    """Normal, with variance 2/fanIn."""

    _type, _fields = WeightInit.RELU, _IN


class ReluUniformInitScheme(WeightInitScheme):
    """Uniform within ±√(6/fanIn)."""

    _type, _fields = WeightInit.RELU_UNIFORM, _IN


class SigmoidUniformInitScheme(WeightInitScheme):
    """Uniform within ±4√(6/(fanIn + fanOut))."""

    _type, _fields = WeightInit.SIGMOID_UNIFORM, _BOTH


class LecunUniformInitScheme(WeightInitScheme):
    """Uniform within ±3/√fanIn."""

    _type, _fields = WeightInit.LECUN_UNIFORM, _IN


class VarScalingNormalFanInInitScheme(WeightInitScheme):
    """Normal, with variance 1/fanIn."""

    _type, _fields = WeightInit.VAR_SCALING_NORMAL_FAN_IN, _IN


class VarScalingNormalFanOutInitScheme(WeightInitScheme):
    """Normal, with variance 1/fanOut."""

    _type, _fields = WeightInit.VAR_SCALING_NORMAL_FAN_OUT, _OUT


class VarScalingNormalFanAvgInitScheme(WeightInitScheme):
    """Normal, with variance 2/(fanIn + fanOut)."""

    _type, _fields = WeightInit.VAR_SCALING_NORMAL_FAN_AVG, _BOTH


class VarScalingNormalUniformFanInInitScheme(WeightInitScheme):
    """Uniform within ±3/√fanIn."""

    _type, _fields = WeightInit.VAR_SCALING_UNIFORM_FAN_IN, _IN


class VarScalingNormalUniformFanOutInitScheme(WeightInitScheme):
    """Uniform within ±3/√fanOut."""

    _type, _fields = WeightInit.VAR_SCALING_UNIFORM_FAN_OUT, _OUT


class VarScalingUniformFanAvgInitScheme(WeightInitScheme):
    """Uniform within ±3√(2/(fanIn + fanOut))."""

    _type, _fields = WeightInit.VAR_SCALING_UNIFORM_FAN_AVG, _BOTH
