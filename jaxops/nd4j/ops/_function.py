"""The base of every op: its place in a graph, its names and its properties."""

from __future__ import annotations

import copy
import enum
import logging
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from jaxops.nd4j._errors import (
    IllegalArgumentException,
    IllegalStateException,
    ND4JIllegalStateException,
    NoOpNameFoundException,
    UnsupportedOperationException,
)
from jaxops.nd4j._java import Accessors, Flag, JavaEnum, listed, plain, spread
from jaxops.nd4j._types import DataType, OpType, VariableType
from jaxops.nd4j.samediff._variable import SDVariable

_NOT_PROPERTIES = ("sameDiff", "ownName", "ownNameSetWithDefault")
_ARRAY_FIELDS = ("dimensions", "extraArgs")


class DifferentialFunction(Accessors):
    """An op, which either holds arrays or is part of a `SameDiff`.

    Attributes:
        sameDiff: The graph, or `None` in array mode.
        ownName: This instance's unique name.
    """

    _tensorflow_names: ClassVar[tuple[str, ...]] = ()
    _onnx_name: ClassVar[str | None] = None
    _config_field: ClassVar[str | None] = None
    _config_class: ClassVar[Any] = None

    def __init__(self, sameDiff: Any = None, args: Sequence[SDVariable] | None = None) -> None:
        self.sameDiff: Any = None
        self.ownName: Any = None
        self.ownNameSetWithDefault = False
        self.inPlace = False
        self.dimensions: list[int] | None = None
        self.extraArgs: list[Any] | None = None
        self.scalarValue: Any = None
        self._args: list[SDVariable] = []
        self._results: list[SDVariable] | None = None
        self._regions: tuple[Any, ...] = ()
        self._tied: dict[str, Callable[[], Any]] = {}  # properties that an importer left open
        if sameDiff is None:
            self.setInstanceId()
        else:
            self._join(sameDiff, listed(args))

    def opName(self) -> str:
        """The kernel's name."""
        raise UnsupportedOperationException(f"{type(self).__name__} must override opName().")

    def opType(self) -> OpType:
        return OpType.CUSTOM

    def toString(self) -> str:
        return self.opName()

    def __str__(self) -> str:
        return self.toString()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.ownName!r}>"

    def setInstanceId(self) -> None:
        """Names the op if it has no name, and registers it with its graph if it has one."""
        graph = self.sameDiff
        if graph is None:
            if self.ownName is None:
                self.ownName, self.ownNameSetWithDefault = str(uuid.uuid4()), True
        elif graph._ops.get(self.ownName) is not self:
            if self.ownName is None or self.ownNameSetWithDefault or self.ownName in graph._ops:
                self.ownName, self.ownNameSetWithDefault = graph._fresh(self.opName()), True
            graph._ops[self.ownName] = self

    def setOwnName(self, name: str | None) -> None:
        ops = {} if self.sameDiff is None else self.sameDiff._ops
        if ops.get(name, self) is not self:
            raise IllegalArgumentException(f"Another op named {name!r} already exists.")
        registered = ops.get(self.ownName) is self and ops.pop(self.ownName)
        self.ownName, self.ownNameSetWithDefault = name, False
        if registered:
            self.setInstanceId()

    def f(self) -> Any:
        """The graph's op factory of 2018, which has the methods of all its namespaces."""
        return self._graph("f").f()

    # Inputs and outputs, in graph mode.

    def args(self) -> list[SDVariable] | None:
        return None if self.sameDiff is None else list(self._args)

    def arg(self, index: int | None = None) -> SDVariable | None:
        if index is None:
            return self._args[0] if self._args else None
        if index not in range(len(self._args)):
            raise IllegalArgumentException(
                f"Op {str(self)!r} has {len(self._args)} inputs, so no input {index}."
            )
        return self._args[index]

    def argNames(self) -> list[str]:
        return [variable.name() for variable in self._args]

    def larg(self) -> SDVariable:
        if not self._args:
            raise ND4JIllegalStateException(f"Op {str(self)!r} has no inputs, so no `larg`.")
        return self._args[0]

    def rarg(self) -> SDVariable:
        if len(self._args) != 2:
            raise ND4JIllegalStateException(
                f"`rarg` needs exactly 2 inputs, but {str(self)!r} has {len(self._args)}."
            )
        return self._args[1]

    def replaceArg(self, index: int, variable: SDVariable) -> None:
        if self.sameDiff is not None:
            self.arg(index)
            self._args[index] = self.sameDiff._find(variable)
            self._changed()

    def hasPlaceHolderInputs(self) -> bool:
        """Whether any input is computed from a placeholder."""
        return bool(self._args) and any(
            v.isPlaceHolder() for v in self.sameDiff._ancestors(self._args)
        )

    def getNumOutputs(self) -> int:
        """-1 leaves the count to the descriptor."""
        return -1

    def calculateOutputDataTypes(self, dataTypes: Sequence[Any]) -> list[DataType]:
        raise UnsupportedOperationException(f"{type(self).__name__} has no rule for its dtypes.")

    def outputVariables(self, baseName: str | None = None) -> list[SDVariable]:
        """The outputs, which the first call creates as `base`, `base:1`, `base:2` and so on."""
        if self._results is None:
            graph = self._graph("outputVariables")
            self.setInstanceId()
            self._before_outputs()
            dtypes = self.calculateOutputDataTypes([variable.dataType() for variable in self._args])
            if baseName is None:
                base = (
                    graph._fresh(self.ownName) if graph.hasVariable(self.ownName) else self.ownName
                )
            else:
                base = graph._scoped(baseName)
            names = [graph._claim(f"{base}:{k}" if k else base) for k in range(len(dtypes))]
            self._results = [
                graph._add_variable(n, VariableType.ARRAY, d) for n, d in zip(names, dtypes)
            ]
            for variable in self._results:
                variable._producer, variable._regions = self, self._regions
        return list(self._results)

    def outputs(self) -> list[SDVariable]:
        return self.outputVariables()

    def outputVariable(self) -> SDVariable:
        return self.outputVariables()[0]

    def outputVariablesNames(self) -> list[str]:
        return [variable.name() for variable in self.outputVariables()]

    # Gradients.

    def doDiff(self, gradients: Sequence[Any]) -> list[Any]:
        """From a gradient for each output to one for each input, by `jax.vjp` of the kernel.

        A gradient that is `None` or left out counts as zero. In array mode they are all arrays.
        """
        return self._differentiate(listed(gradients))

    def diff(self, gradients: Sequence[SDVariable]) -> list[SDVariable]:
        """Records what `doDiff` gives as each input's gradient, or adds it to the one there."""
        graph, results = self._graph("diff"), self.doDiff(gradients)
        if results is None:
            raise IllegalStateException(f"doDiff of {str(self)!r} gave None.")
        results = spread([results])
        for k, (variable, gradient) in enumerate(zip(self._args, results)):
            name, earlier = f"{variable.name()}-grad", variable._gradient
            if earlier is not None:
                gradient = earlier.add(gradient)
                if earlier.name() == name:
                    earlier.rename(graph._fresh(name))
            if gradient.getVariableType() is VariableType.ARRAY and not graph.hasVariable(name):
                gradient.rename(name)
            variable._gradient = results[k] = gradient
        return results

    # Other frameworks.

    def tensorflowName(self) -> str:
        if not self._tensorflow_names:
            raise NoOpNameFoundException(f"Op {str(self)!r} has no TensorFlow name.")
        return self._tensorflow_names[0]

    def tensorflowNames(self) -> list[str]:
        return (
            list(self._tensorflow_names)
            if len(self._tensorflow_names) > 1
            else [self.tensorflowName()]
        )

    def onnxName(self) -> str:
        if self._onnx_name is None:
            raise NoOpNameFoundException(f"Op {str(self)!r} has no ONNX name.")
        return self._onnx_name

    def onnxNames(self) -> list[str]:
        return [self.onnxName()]

    def initFromTensorFlow(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        """Configures the op from a TensorFlow `NodeDef`. Most ops have nothing to read."""

    def initFromOnnx(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        """Configures the op from an ONNX `NodeProto`. Most ops have nothing to read."""

    def mappingsForFunction(self) -> dict[str, dict[str, Any]]:
        """By foreign op name and by property, the attribute or input that it comes from."""
        return {}

    def attributeAdaptersForFunction(self) -> dict[str, dict[str, Any]]:
        """By foreign op name and by property, what converts the attribute."""
        return {}

    # Properties.

    def isConfigProperties(self) -> bool:
        return self._config_field is not None

    def configFieldName(self) -> str | None:
        return self._config_field

    def propertiesForFunction(self) -> dict[str, Any]:
        """The configuration's properties, or else the fields other than arguments and names."""
        if self._config_field:
            config = getattr(self, self._config_field)
            return {} if config is None else self._config_properties(config)
        return {
            name: plain(value)
            for name, value in vars(self).items()
            if not (name.startswith("_") or name.endswith("Arguments") or name in _NOT_PROPERTIES)
        }

    def setPropertiesForFunction(self, properties: Mapping[str, Any]) -> None:
        for field, value in properties.items():
            if self._holder(field) is None:
                logging.getLogger(__name__).warning("Op %r has no property %r.", str(self), field)
            else:
                self.setValueFor(field, value)

    def getValue(self, field: str) -> Any:
        return plain(getattr(self._holder_of(field), field))

    def setValueFor(self, field: str, value: Any) -> None:
        """Writes a property, converted to its type. As in ND4J, the iArgs stay as they are."""
        holder = self._holder_of(field)
        old = getattr(holder, field)
        if isinstance(old, JavaEnum) and value is not None:
            value = type(old).valueOf(value)
        elif isinstance(old, DataType) and value is not None:
            value = DataType.__members__.get(str(value).upper()) or DataType(value)
        elif isinstance(old, (int, float)) and not isinstance(old, enum.Enum):
            if value is None:
                raise ND4JIllegalStateException(f"Op {str(self)!r}: `{field}` cannot be None.")
            value = bool(value) if isinstance(old, (bool, Flag)) else value
        elif (isinstance(old, list) or field in _ARRAY_FIELDS) and value is not None:
            value = listed(value)
        setattr(holder, field, value)
        self._changed()

    def resolvePropertiesFromSameDiffBeforeExecution(self) -> None:
        """Fills the properties that an importer tied to variables, where their arrays are known."""
        for field, read in list(self._tied.items()):
            if (value := read()) is not None:
                self.setValueFor(field, value)
                del self._tied[field]
                self._refresh_arguments()

    # Identity.

    def dup(self) -> Self:
        """A copy with the same inputs, and with arguments and a configuration of its own."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, (list, dict)) or name == self._config_field:
                setattr(twin, name, copy.copy(value))
        twin._results = None
        return twin

    def equals(self, other: object) -> bool:
        return (
            isinstance(other, DifferentialFunction)
            and type(other) is type(self)
            and other._key() == self._key()
        )

    def hashCode(self) -> int:
        return zlib.crc32(self._key().encode()) - 2**31

    def __eq__(self, other: object) -> bool:
        return self.equals(other)

    def __hash__(self) -> int:
        return self.hashCode()

    def _differentiate(self, gradients: Sequence[Any]) -> list[Any]:
        raise UnsupportedOperationException(f"Op {str(self)!r} has no gradient of its own.")

    def _key(self) -> str:
        return repr((self.inPlace, self.scalarValue, self.dimensions, self.ownName))

    def _graph(self, method: str) -> Any:
        if self.sameDiff is None:
            raise IllegalStateException(
                f"`{method}` needs a SameDiff, but {str(self)!r} is in array mode."
            )
        return self.sameDiff

    def _join(self, graph: Any, args: Sequence[SDVariable]) -> None:
        for position, variable in enumerate(args):
            if not isinstance(variable, SDVariable):
                raise IllegalArgumentException(
                    f"Op {str(self)!r}: input {position} must be an SDVariable; "
                    f"got {type(variable).__name__}."
                )
        self._args = [graph._admit(variable) for variable in args]
        # Without inputs, nothing would tie the op to the loop or branch that is being built.
        self.sameDiff, self._regions = graph, graph._regions if args else ()
        self.setInstanceId()
        self._changed()

    def _changed(self) -> None:
        for variable in self._results or ():
            self.sameDiff._forget(variable)

    def _holder(self, field: str) -> Any:
        """The op or its configuration, whichever has the field. A missing one is made afresh."""
        if self._config_field and field in self._config_class.__dataclass_fields__:
            if getattr(self, self._config_field) is None:
                setattr(self, self._config_field, self._config_class())
            return getattr(self, self._config_field)
        return self if field in vars(self) and not field.startswith("_") else None

    def _holder_of(self, field: str) -> Any:
        if (holder := self._holder(field)) is None:
            raise IllegalArgumentException(f"Op {str(self)!r} has no field {field!r}.")
        return holder

    def _config_properties(self, config: Any) -> dict[str, Any]:
        return config.toProperties()

    def _refresh_arguments(self) -> None:
        """Derives the argument lists again, in an op that has a configuration."""

    def _before_outputs(self) -> None:
        self.resolvePropertiesFromSameDiffBeforeExecution()
