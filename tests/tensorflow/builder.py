"""Builds GraphDefs without TensorFlow, with frames laid out as TensorFlow 1 lays them out.

graph = Builder()
x = graph.placeholder("x", shape=())
(y,) = graph.while_loop(lambda v: v < 100.0, lambda v: [v * 2.0], [x])
graph.output("y", y)
model = jaxops.load(graph.save(folder / "model.pb"))
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from google.protobuf import text_format

from jaxops.formats.tensorflow._messages import DATA_TYPES, message_class
from jaxops.formats.tensorflow._outputs import OUTPUT_NAMES

_CODES = {
    np.dtype(dtype): code
    for code, (name, dtype) in enumerate(DATA_TYPES.items())
    if dtype and not name.startswith("Q")
}


@dataclass(frozen=True)
class Shape:
    """A shape attribute, as opposed to a list of integers. `None` is an unknown size or rank."""

    sizes: tuple | None


@dataclass(frozen=True)
class Function:
    """A function attribute."""

    name: str


@dataclass(eq=False)
class _Context:
    """A loop or a branch. Outer tensors come in through `admit`, and `pivot` anchors constants."""

    parent: "_Context | None"
    admit: object
    pivot: "Tensor | None" = None
    admitted: dict = field(default_factory=dict)


def _operator(op_type, reflected=False):
    def apply(self, other):
        return self.graph.op(op_type, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    """An output of a node. `tensor[k]` is that node's output k."""

    graph: "Builder"
    node: str
    op_type: str
    context: _Context | None
    index: int = 0

    __array_priority__ = 100
    __add__, __radd__ = _operator("AddV2"), _operator("AddV2", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __matmul__ = _operator("RealDiv"), _operator("MatMul")
    __lt__, __gt__, __and__ = _operator("Less"), _operator("Greater"), _operator("LogicalAnd")

    def __getitem__(self, index):
        return Tensor(self.graph, self.node, self.op_type, self.context, index)


def as_array(value):
    """Python's floats and integers become 32-bit, as in TensorFlow."""
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value)
    array = np.asarray(value)
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))


def _set_shape(message, sizes):
    message.unknown_rank = sizes is None
    for size in sizes or ():
        message.dim.add(size=-1 if size is None else size)


def _set_attribute(message, value):
    if isinstance(value, Shape):
        _set_shape(message.shape, value.sizes)
    elif isinstance(value, Function):
        message.func.name = value.name
    elif isinstance(value, np.ndarray):
        message.tensor.dtype = _CODES[value.dtype]
        _set_shape(message.tensor.tensor_shape, value.shape)
        if value.dtype.hasobject:
            message.tensor.string_val.extend(value.flat)
        else:
            message.tensor.tensor_content = value.tobytes()
    elif isinstance(value, (list, tuple)):
        message.list.SetInParent()
        for item in value:
            single = message_class("AttrValue")()
            _set_attribute(single, item)
            ((kind, content),) = single.ListFields()
            getattr(message.list, kind.name).append(content)
    elif isinstance(value, (type, np.dtype)):
        message.type = _CODES[np.dtype(value)]
    else:
        kind = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
        setattr(message, kind, value.encode() if kind == "s" else value)


class Builder:
    """A graph under construction. `message` is the GraphDef, and may be edited directly."""

    def __init__(self):
        self.message = message_class("GraphDef")(versions={"producer": 27})
        self._nodes, self._in_function = self.message.node, False
        self._context, self._uses = None, Counter()

    def save(self, path, *, text=False):
        write = text_format.MessageToBytes if text else type(self.message).SerializeToString
        path.write_bytes(write(self.message))
        return path

    def node(self, name):
        return next(node for node in self.message.node if node.name == name)

    def _fresh(self, stem):
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem]}"

    def _edge(self, tensor):
        if not self._in_function or tensor.op_type == "_Arg":
            return f"{tensor.node}:{tensor.index}" if tensor.index else tensor.node
        if tensor.op_type in OUTPUT_NAMES:
            return f"{tensor.node}:{OUTPUT_NAMES[tensor.op_type][tensor.index]}:0"
        if any(tensor.op_type == f.signature.name for f in self.message.library.function):
            return f"{tensor.node}:result{tensor.index}:0"
        return f"{tensor.node}:output:{tensor.index}"

    def _add(self, op_type, inputs, context, name=None, after=(), **attributes):
        name = name or self._fresh(op_type)
        edges = [*map(self._edge, inputs), *(f"^{tensor.node}" for tensor in after)]
        node = self._nodes.add(name=name, op=op_type, input=edges)
        for key, value in attributes.items():
            _set_attribute(node.attr[key], value)
        return Tensor(self, name, op_type, context)

    def _within(self, value, context):
        """The value as nodes of `context` see it."""
        if not isinstance(value, Tensor):
            return self.constant(value)
        if value.context is context:
            return value
        key = value.node, value.index
        if key not in context.admitted:
            context.admitted[key] = context.admit(self._within(value, context.parent))
        return context.admitted[key]

    @contextmanager
    def _inside(self, context):
        outer, self._context = self._context, context
        yield
        self._context = outer

    def op(self, op_type, *inputs, name=None, after=(), **attributes):
        """Adds a node and returns its first output. An input that is no tensor becomes a Const."""
        context = self._context
        inputs = [self._within(value, context) for value in inputs]
        if context and all(tensor.op_type == "Enter" for tensor in inputs):
            after = [*after, context.pivot]
        return self._add(op_type, inputs, context, name, after, **attributes)

    def placeholder(self, name, dtype=np.float32, shape=None):
        return self.op("Placeholder", name=name, dtype=dtype, shape=Shape(shape))

    def constant(self, value, name=None):
        value = as_array(value)
        return self.op("Const", name=name, dtype=value.dtype, value=value)

    def weight(self, name, value):
        """A variable as freezing leaves it."""
        return self.op("Identity", self.constant(value, name), name=f"{name}/read")

    def output(self, name, value):
        return self.op("Identity", value, name=name)

    def while_loop(self, condition, body, initial):
        """A loop made of Enter, Merge, Switch, NextIteration and Exit."""
        outer, frame = self._context, self._fresh("while")

        def enter(value, is_constant=True):
            return self._add("Enter", [value], loop, frame_name=frame, is_constant=is_constant)

        loop = _Context(outer, enter)
        starts = [enter(self.op("Identity", value), is_constant=False) for value in initial]
        merges = [self._add("Merge", [start], loop) for start in starts]
        merge_nodes = self._nodes[-len(merges) :]
        with self._inside(loop):
            loop.pivot = merges[0]
            go_on = self.op("LoopCond", condition(*merges))
            switches = [self.op("Switch", merge, go_on) for merge in merges]
            values = [self.op("Identity", switch[1]) for switch in switches]
            loop.pivot = values[0]
            for node, value in zip(merge_nodes, body(*values), strict=True):
                node.input.append(self.op("NextIteration", value).node)
        return [self._add("Exit", [switch], outer) for switch in switches]

    def cond(self, predicate, if_true, if_false):
        """A conditional made of Switch and Merge. Each function returns a list."""
        outer = self._context
        predicate = self.op("Identity", predicate)

        def side(index, function):
            branch = _Context(outer, lambda x: self._add("Switch", [x, predicate], branch)[index])
            branch.pivot = self._add("Identity", [branch.admit(predicate)], branch)
            with self._inside(branch):
                return [self._within(value, branch) for value in function()]

        pairs = zip(side(0, if_false), side(1, if_true), strict=True)
        return [self._add("Merge", pair, outer) for pair in pairs]

    def function(self, name, body, arguments, *, returns=np.float32):
        """Adds a function of so many `arguments` to the library. `body` returns a list.

        Its nodes that end in "VariableOp" are its side effects, and `returns` is its results' type.
        """
        function = self.message.library.function.add(signature={"name": name})
        names = [function.signature.input_arg.add(name=f"arg{k}").name for k in range(arguments)]
        outer = self._nodes, self._in_function
        self._nodes, self._in_function = function.node_def, True
        with self._inside(None):
            for k, value in enumerate(body(*(Tensor(self, arg, "_Arg", None) for arg in names))):
                function.signature.output_arg.add(name=f"result{k}", type=_CODES[np.dtype(returns)])
                function.ret[f"result{k}"] = self._edge(self._within(value, None))
        effects = [node.name for node in function.node_def if node.op.endswith("VariableOp")]
        function.control_ret.update(zip(effects, effects))
        self._nodes, self._in_function = outer
        return Function(name)

    def functional_while(self, condition, body, initial):
        """A loop as TensorFlow 2 writes it. The functions may use only their arguments."""
        count = len(initial)
        test = self.function(self._fresh("cond"), lambda *v: [condition(*v)], count, returns=bool)
        step = self.function(self._fresh("body"), body, count)
        loop = self.op("While", *initial, cond=test, body=step)
        return [loop[k] for k in range(count)]
