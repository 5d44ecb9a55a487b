"""The part of `SameDiff` that runs, differentiates and trains a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxops.formats.samediff._ops.kernel import Counts, Kernel, always
from jaxops.formats.samediff._reader import to_source
from jaxops.graph.ir._nodes import Role
from jaxops.graph.passes._structure import unconditional
from jaxops.nd4j._errors import (
    IllegalArgumentException,
    IllegalStateException,
    UnsupportedOperationException,
)
from jaxops.nd4j._java import spread
from jaxops.nd4j._types import DataType, VariableType
from jaxops.nd4j.ops._custom_op import GradientOp
from jaxops.nd4j.samediff._programs import Arrays, Gradients, Program, reported
from jaxops.nd4j.samediff._store import GraphStore
from jaxops.nd4j.samediff._variable import SDVariable
from jaxops.nd4j.training._training import (
    DataSet,
    History,
    LossCurve,
    Step,
    batches,
    epoch_means,
    placeholders_of,
)
from jaxops.nd4j.training._training_config import TrainingConfig
from jaxops.nd4j.training._updaters import State

Placeholders = Mapping[Any, Any] | None
Compiled = TypeVar("Compiled")


class Runner(GraphStore):
    def __init__(self) -> None:
        super().__init__()
        self._losses: list[SDVariable] = []
        self._training_config: TrainingConfig | None = None
        self._updater_state: dict[SDVariable, State] = {}

    def output(self, placeholders: Placeholders, *outputs: Any) -> dict[str, jax.Array]:
        """The variables' values. Only what they need is run, compiled once per set of shapes."""
        names = tuple(spread(outputs))
        if not names:
            raise IllegalStateException("`output` needs the name of at least one variable.")
        program = self._cached(names, lambda: Program(self, [self._find(name) for name in names]))
        return program.run(placeholders)

    def outputSingle(self, placeholders: Placeholders, output: Any) -> jax.Array:
        (value,) = self.output(placeholders, output).values()
        return value

    def outputAll(self, placeholders: Placeholders = None) -> dict[str, jax.Array]:
        """Every variable's value, except for those inside loops and branches."""
        return self.output(placeholders, self._outer_variables())

    def setLossVariables(self, *variables: Any) -> None:
        self._losses = list(
            dict.fromkeys(self._as_loss(variable) for variable in spread(variables))
        )

    def addLossVariable(self, variable: Any) -> None:
        self.setLossVariables([*self._losses, variable])

    def getLossVariables(self) -> list[str]:
        return [variable.name() for variable in self._losses]

    def calculateGradients(
        self, placeholders: Placeholders, *variables: Any
    ) -> dict[str, jax.Array]:
        """The gradient of the losses' sum in each variable that has one, by the variable's name."""
        if not (wanted := [self._find(variable) for variable in spread(variables)]):
            raise IllegalArgumentException(
                "`calculateGradients` needs the name of at least one variable."
            )
        return self._gradients(self._objective(), wanted).run(placeholders)

    def grad(self, name: Any) -> SDVariable | None:
        """A variable, `<name>-grad`, for the gradient of the losses as they are now set."""
        variable = self._find(name)
        if variable._gradient is not None:
            return variable._gradient
        losses = list(self._objective())
        gradients = self._gradients(losses, [variable])
        if not gradients.names:
            return None
        leaves = [self._find(leaf) for leaf in gradients.program.leaves]

        def gradient(*values: Any, draw_key: Callable[[], Any] = lambda: None) -> Any:
            current = self._gradients(losses, [variable])
            arrays = {leaf.name(): value for leaf, value in zip(leaves, values)}
            return current.apply(arrays, draw_key())[1][variable.name()]

        role = Role.RANDOM if gradients.program.is_random else None
        kernel = Kernel(gradient, Counts(0), always(variable.dataType().dtype), role=role)
        op = GradientOp(f"{variable.name()}-grad", self, leaves, kernel, losses)
        variable._gradient = op.outputVariable()
        return variable._gradient

    getGradForVariable = grad

    def getTrainingConfig(self) -> TrainingConfig | None:
        return self._training_config

    def setTrainingConfig(self, config: TrainingConfig) -> None:
        """The updater's state is kept if the new updater is of the same class."""
        if self._training_config and type(self._training_config.updater) is not type(
            config.updater
        ):
            self._updater_state = {}
        self._training_config = config

    def fit(
        self, data: Any, epochs: int = 1, validationData: Any = None, validationFrequency: int = 1
    ) -> History:
        """Trains every VARIABLE in place, on a `DataSet` or on an iterable of them."""
        if (config := self._training_config) is None:
            raise IllegalStateException(
                "`fit` needs a training configuration: call setTrainingConfig."
            )
        if unread := [key for key in ("updater", "regularization") if key in config._unread]:
            raise UnsupportedOperationException(
                f"The saved `{unread[0]}`, {config._unread[unread[0]]!r}, has a class or a "
                "schedule that jaxops lacks. Set another with setTrainingConfig."
            )
        step, names = self._training_step(config), [loss.name() for loss in self._objective()]

        def train(batch: DataSet) -> Arrays:
            fed = self._evaluate(batch, config, "train")
            states = {variable.name(): state for variable, state in self._updater_state.items()}
            totals = step.run(fed, states, config.iterationCount)
            self._updater_state = {self._variables[name]: state for name, state in states.items()}
            config.iterationCount += 1
            return totals

        def validate(batch: DataSet) -> Arrays:
            losses = self.output(self._evaluate(batch, config, "validation"), names)
            return {name: jnp.sum(loss) for name, loss in losses.items()}

        training, validation = [], []
        for epoch in range(1, epochs + 1):
            training.append(epoch_means(map(train, batches(data)), names))
            config.epochCount += 1
            if validationData is not None and epoch % validationFrequency == 0:
                validation.append(epoch_means(map(validate, batches(validationData)), names))
        return History(LossCurve(names, training), LossCurve(names, validation))

    def _cached(self, key: Any, make: Callable[[], Compiled]) -> Compiled:
        key = (key, jax.config.jax_enable_x64)  # pyright: ignore[reportAttributeAccessIssue]
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = make()
        return compiled

    def _gradients(self, losses: Sequence[SDVariable], wanted: Sequence[SDVariable]) -> Gradients:
        return self._cached(
            (Gradients, *losses, None, *wanted), lambda: Gradients(self, losses, wanted)
        )

    def _training_step(self, config: TrainingConfig) -> Step:
        losses, updater = self._objective(), config.updater
        trained = [
            v for v in self._variables.values() if v.getVariableType() is VariableType.VARIABLE
        ]
        self._updater_state = {
            v: state
            if (state := self._updater_state.get(v, {})).keys() == set(updater._keys)
            else updater._initial(v._on_device())
            for v in trained
        }
        settings = repr((updater, config.regularization, config.minimize))
        return self._cached(
            (Step, *losses, settings, *trained), lambda: Step(self, losses, trained, config)
        )

    def _evaluate(self, batch: DataSet, config: TrainingConfig, when: str) -> Arrays:
        """Shows the batch to the configuration's evaluations, and returns its placeholders."""
        fed = placeholders_of(batch, config)
        for name, index, evaluation in config._evaluations[when]:
            evaluation.eval(batch._parts()[1][index], self.outputSingle(fed, name))
        return fed

    def _as_loss(self, name: Any) -> SDVariable:
        variable = self._find(name)
        if (
            variable.getVariableType() is not VariableType.ARRAY
            or not variable.dataType().isFPType()
        ):
            raise IllegalStateException(
                f"A loss must be an op's floating-point result; got {variable!r}."
            )
        return variable

    def _objective(self) -> list[SDVariable]:
        """The loss variables, else the training configuration's, else the graph's only result."""
        if self._losses:
            return self._losses
        if self._training_config and self._training_config.lossVariables:
            return [self._as_loss(name) for name in self._training_config.lossVariables]
        ends = self._results()
        if len(ends) != 1:
            raise IllegalStateException(
                f"No loss is set, and the graph has {len(ends)} results to choose from: "
                f"{[variable.name() for variable in ends[:8]]}. Call setLossVariables."
            )
        return [self._as_loss(ends[0])]

    def _results(self) -> list[SDVariable]:
        """The results that no op reads, apart from the unused sides of Switches."""
        ops = self._forward_ops()
        read = {variable for op in ops for variable in op._args}
        return [
            v for op in ops if op.opName() != "switch" for v in op._results or () if v not in read
        ]

    def _outer_variables(self) -> list[str]:
        source = to_source(self._export())
        numeric = {
            n: ref
            for n, ref in source.names.items()
            if self._variables[n].dataType() != DataType.UTF8
        }
        outer = reported(unconditional, source.nodes, list(numeric.values()), self._limits)
        return [name for name, ref in numeric.items() if ref in outer]
