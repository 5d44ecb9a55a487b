"""`SameDiff.fit`: its data, its step and its history."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.nd4j._errors import IllegalArgumentException, IllegalStateException
from jaxops.nd4j._java import Accessors, is_array, listed
from jaxops.nd4j.samediff._programs import Arrays, Gradients, compiled
from jaxops.nd4j.samediff._store import GraphStore
from jaxops.nd4j.samediff._variable import SDVariable
from jaxops.nd4j.training._training_config import (
    L1Regularization,
    L2Regularization,
    TrainingConfig,
    WeightDecay,
)
from jaxops.nd4j.training._updaters import State


class DataSet(Accessors):
    """One batch: an array of features, and optionally labels and masks."""

    def __init__(
        self, features: Any, labels: Any = None, featuresMask: Any = None, labelsMask: Any = None
    ) -> None:
        self.features, self.labels = features, labels
        self.featuresMask, self.labelsMask = featuresMask, labelsMask

    def _parts(self) -> list[list[Any]]:
        return [[] if part is None else [part] for part in vars(self).values()]


class MultiDataSet(DataSet):
    """One batch, in which each part is a list of arrays."""

    def _parts(self) -> list[list[Any]]:
        return [listed(part) for part in vars(self).values()]


def as_batch(data: Any) -> DataSet | None:
    """A data set, or a tuple of arrays that stands for one. All else is a source of batches."""
    if isinstance(data, tuple) and data and is_array(data[0]):
        return DataSet(*data)
    return data if isinstance(data, DataSet) else None


def batches(data: Any) -> Iterator[DataSet]:
    if (single := as_batch(data)) is not None:
        data = [single]
    elif hasattr(data, "reset"):
        data.reset()
    for item in data:
        if (batch := as_batch(item)) is None:
            raise IllegalArgumentException(f"A batch must be a DataSet; got {type(item).__name__}.")
        yield batch


def placeholders_of(batch: DataSet, config: TrainingConfig) -> Arrays:
    fed = {}
    for part, arrays in zip(("Feature", "Label", "FeatureMask", "LabelMask"), batch._parts()):
        names = getattr(config, f"dataSet{part}Mapping") or []
        if len(names) != len(arrays) and (part == "Feature" or (part == "Label" and names)):
            raise IllegalStateException(
                f"`dataSet{part}Mapping` has {len(names)} names, "
                f"but the data has {len(arrays)} such arrays."
            )
        fed |= {name: array for name, array in zip(names, arrays) if name is not None}
    return fed


class LossCurve(Sequence[float]):
    """Each loss's mean over each epoch's batches. As a sequence, it is their total by epoch."""

    def __init__(self, names: Sequence[str], values: Sequence[Sequence[float]]) -> None:
        self._names, self._values = list(names), np.reshape(values, (len(values), len(names)))

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, epoch: Any) -> Any:
        return self._values.sum(axis=1)[epoch].tolist()

    def getLossNames(self) -> list[str]:
        return list(self._names)

    def getLossValues(self) -> np.ndarray:
        """[epochs, losses]"""
        return self._values

    def meanLoss(self, name: Any, epoch: int | None = None) -> Any:
        """One loss by epoch, or in one epoch. Given only an epoch, all the losses' total in it."""
        if isinstance(name, int):
            return self[name]
        column = self._values[:, self._names.index(name if isinstance(name, str) else name.name())]
        return column.tolist() if epoch is None else float(column[epoch])

    def lastMeanLoss(self, name: Any = None) -> float:
        return self[-1] if name is None else self.meanLoss(name, -1)


class History:
    """What `fit` returns."""

    def __init__(self, training: LossCurve, validation: LossCurve) -> None:
        self._training, self._validation = training, validation

    def lossCurve(self) -> LossCurve:
        return self._training

    getLossCurve = lossCurve

    def validationLossCurve(self) -> LossCurve:
        return self._validation

    def trainingEpochs(self) -> int:
        return len(self._training)


class Step:
    """One compiled training step, for one updater and one set of losses."""

    def __init__(
        self,
        sd: GraphStore,
        losses: Sequence[SDVariable],
        trained: Sequence[SDVariable],
        config: TrainingConfig,
    ) -> None:
        self._sd, self._gradients = sd, Gradients(sd, losses, trained)
        self.uses, self.baked = self._gradients.uses, self._gradients.baked
        # Copies, since a caller may change the originals and `jit` would not notice.
        self._config = TrainingConfig.fromJson(config.toJson())
        self._compiled = compiled(self._apply)

    def run(self, placeholders: Arrays, states: dict[str, State], iteration: int) -> Arrays:
        """Changes the variables and `states`, and returns each loss's total before the step."""
        program, own = (
            self._gradients.program,
            {name: states[name] for name in self._gradients.names},
        )
        totals, weights, own = self._compiled(
            program.arrays(placeholders), own, np.int32(iteration), program.key()
        )
        states.update(own)
        for name, value in weights.items():
            self._sd._variables[name]._store(value)
        return totals

    def _apply(
        self, arrays: Arrays, states: Mapping[str, State], step: Any, key: Any
    ) -> tuple[Arrays, ...]:
        totals, gradients = self._gradients.apply(arrays, key)
        stepped = {
            name: self._update(arrays[name], g, states[name], step) for name, g in gradients.items()
        }
        return (
            totals,
            {n: w for n, (w, _) in stepped.items()},
            {n: s for n, (_, s) in stepped.items()},
        )

    def _update(self, weights: Any, gradient: Any, state: State, step: Any) -> tuple[Any, State]:
        config = self._config
        for term in config.regularization:
            if isinstance(term, L1Regularization):
                gradient += term.l1 * jnp.sign(weights)
            elif isinstance(term, L2Regularization):
                gradient += term.l2 * weights
        update, state = config.updater._update(gradient, state, step)
        for term in config.regularization:
            if isinstance(term, WeightDecay):
                rate = getattr(config.updater, "learningRate", 1.0) if term.applyLR else 1.0
                update += term.coeff * rate * weights
        return (weights - update if config.minimize else weights + update).astype(
            weights.dtype
        ), state


def epoch_means(totals: Iterable[Arrays], names: Sequence[str]) -> list[float]:
    rows = [[batch[name] for name in names] for batch in totals]
    if not rows:
        raise IllegalStateException(
            "The data has no batches. For several epochs, pass a list and not an iterator."
        )
    return np.mean(np.asarray(rows, float), axis=0).tolist()
