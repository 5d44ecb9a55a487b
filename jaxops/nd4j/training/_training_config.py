"""How a graph is trained, and that as the JSON in its file."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from jaxops.nd4j._errors import IllegalStateException
from jaxops.nd4j._java import Accessors, Bean, is_flag, spread
from jaxops.nd4j.training._updaters import UPDATERS, IUpdater

_UPDATER = "org.nd4j.linalg.learning.config."
_REGULARIZATION = "org.nd4j.linalg.learning.regularization."
_FIXED = "org.nd4j.linalg.schedule.FixedSchedule"
_MAPPINGS = [f"dataSet{part}Mapping" for part in ("Feature", "Label", "FeatureMask", "LabelMask")]
_EVALUATIONS = [
    f"{when}Evaluation{part}" for when in ("train", "validation") for part in ("s", "Labels")
]


@dataclass
class L1Regularization(Bean):
    """Adds `l1 * sign(w)` to the gradient."""

    _coefficient: ClassVar[str] = "l1"
    l1: float


@dataclass
class L2Regularization(Bean):
    """Adds `l2 * w` to the gradient."""

    _coefficient: ClassVar[str] = "l2"
    l2: float


@dataclass
class WeightDecay(Bean):
    """Adds `coeff * w` to the updater's step, times the learning rate if `applyLR`."""

    _coefficient: ClassVar[str] = "coeff"
    coeff: float
    applyLR: bool = True


_REGULARIZATIONS = {
    kind.__name__: kind for kind in (L1Regularization, L2Regularization, WeightDecay)
}


@dataclass
class TrainingConfig(Accessors):
    """An updater, regularisation, and the placeholders that a data set's arrays are fed to."""

    updater: IUpdater
    regularization: list[Any] = field(default_factory=list)
    minimize: bool = True
    dataSetFeatureMapping: list[str] | None = None
    dataSetLabelMapping: list[str] | None = None
    dataSetFeatureMaskMapping: list[str] | None = None
    dataSetLabelMaskMapping: list[str] | None = None
    lossVariables: list[str] | None = None
    iterationCount: int = 0
    epochCount: int = 0

    def __post_init__(self) -> None:
        # (variable, label index, evaluation), for "train" and for "validation"
        self._evaluations: dict[str, list[tuple[str, int, Any]]] = {"train": [], "validation": []}
        self._unread: dict[str, Any] = {}  # what a file has that jaxops cannot use, to save again

    @staticmethod
    def builder() -> "TrainingConfigBuilder":
        return TrainingConfigBuilder()

    Builder = builder

    def toJson(self) -> str:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        fields["updater"] = {"@class": _UPDATER + type(self.updater).__name__, **vars(self.updater)}
        fields["regularization"] = [
            {
                "@class": _REGULARIZATION + type(term).__name__,
                **vars(term),
                term._coefficient: {"@class": _FIXED, "value": getattr(term, term._coefficient)},
            }
            for term in self.regularization
        ]
        return json.dumps(
            {**fields, **{key: {} for key in _EVALUATIONS}, **self._unread}, indent=2, default=float
        )

    @classmethod
    def fromJson(cls, text: str) -> Self:
        """A schedule, or an updater that jaxops lacks, is kept for saving but stops `fit`."""
        given = json.loads(text)
        config = cls(IUpdater(), minimize=bool(given.get("minimize", True)))
        for key in (*_MAPPINGS, "lossVariables"):
            setattr(
                config, key, None if given.get(key) is None else [str(name) for name in given[key]]
            )
        config.iterationCount, config.epochCount = (
            int(given.get(f"{k}Count", 0)) for k in ("iteration", "epoch")
        )
        config._unread = {key: given[key] for key in _EVALUATIONS if given.get(key)}
        for key, read in (("updater", _updater), ("regularization", _regularization)):
            try:
                setattr(config, key, read(given.get(key)))
            except LookupError:
                config._unread[key] = given.get(key)
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).get("_unread", {}).pop(name, None)
        super().__setattr__(name, value)


def _updater(given: dict[str, Any]) -> IUpdater:
    kind = UPDATERS[given["@class"].removeprefix(_UPDATER)]
    if any(value for key, value in given.items() if key.endswith("Schedule")):
        raise LookupError("a schedule")
    return kind(**{name: float(given[name]) for name in vars(kind()) if name in given})


def _regularization(given: list[dict[str, Any]] | None) -> list[Any]:
    terms = []
    for term in given or ():
        kind = _REGULARIZATIONS[term["@class"].removeprefix(_REGULARIZATION)]
        schedule = term[kind._coefficient]
        if schedule["@class"] != _FIXED:
            raise LookupError("a schedule")
        flags = [bool(term.get("applyLR"))] if kind is WeightDecay else []
        terms.append(kind(float(schedule["value"]), *flags))
    return terms


class TrainingConfigBuilder:
    """Needs an updater, a feature mapping, and a label mapping or `markLabelsUnused()`."""

    def __init__(self) -> None:
        self._config = TrainingConfig(IUpdater())

    def updater(self, updater: IUpdater) -> Self:
        self._config.updater = updater
        return self

    def l1(self, l1: float) -> Self:
        return self._replace(L1Regularization(l1), L1Regularization)

    def l2(self, l2: float) -> Self:
        """Displaces any weight decay."""
        return self._replace(L2Regularization(l2), L2Regularization, WeightDecay)

    def weightDecay(self, coefficient: float, applyLR: bool = True) -> Self:
        """Displaces any `l2`."""
        return self._replace(WeightDecay(coefficient, applyLR), WeightDecay, L2Regularization)

    def regularization(self, *terms: Any) -> Self:
        self._config.regularization = spread(terms)
        return self

    def addRegularization(self, *terms: Any) -> Self:
        return self.regularization([*self._config.regularization, *spread(terms)])

    def minimize(self, *arguments: Any) -> Self:
        """Takes whether to minimise, or the names of the losses."""
        if arguments and is_flag(arguments[0]):
            self._config.minimize = bool(arguments[0])
            return self
        return self._names("lossVariables", arguments)

    def dataSetFeatureMapping(self, *names: Any) -> Self:
        return self._names("dataSetFeatureMapping", names)

    def dataSetLabelMapping(self, *names: Any) -> Self:
        return self._names("dataSetLabelMapping", names)

    def dataSetFeatureMaskMapping(self, *names: Any) -> Self:
        return self._names("dataSetFeatureMaskMapping", names)

    def dataSetLabelMaskMapping(self, *names: Any) -> Self:
        return self._names("dataSetLabelMaskMapping", names)

    def markLabelsUnused(self) -> Self:
        return self._names("dataSetLabelMapping", self._config.dataSetLabelMapping or [])

    def trainEvaluation(self, variable: Any, labelIndex: int, *evaluations: Any) -> Self:
        """`fit` calls each evaluation's `eval(labels, predictions)` before each step."""
        return self._evaluate("train", variable, labelIndex, evaluations)

    def validationEvaluation(self, variable: Any, labelIndex: int, *evaluations: Any) -> Self:
        """The same, for each batch of `fit`'s validation data."""
        return self._evaluate("validation", variable, labelIndex, evaluations)

    def build(self) -> TrainingConfig:
        config = self._config
        for missing, what in (
            (
                type(config.updater) is IUpdater or not isinstance(config.updater, IUpdater),
                "an `updater`",
            ),
            (not config.dataSetFeatureMapping, "a `dataSetFeatureMapping`"),
            (config.dataSetLabelMapping is None, "a `dataSetLabelMapping` or `markLabelsUnused()`"),
        ):
            if missing:
                raise IllegalStateException(f"A TrainingConfig needs {what}.")
        built = replace(config, regularization=list(config.regularization))
        built._evaluations = {when: list(entries) for when, entries in config._evaluations.items()}
        return built

    def _replace(self, term: Any, *displaced: type) -> Self:
        wanted = getattr(term, term._coefficient) > 0
        removed = displaced if wanted else displaced[:1]
        kept = [old for old in self._config.regularization if not isinstance(old, removed)]
        return self.regularization([*kept, term] if wanted else kept)

    def _names(self, key: str, names: Any) -> Self:
        setattr(self._config, key, [_name(name) for name in spread(names)])
        return self

    def _evaluate(self, when: str, variable: Any, index: int, evaluations: Any) -> Self:
        self._config._evaluations[when] += [
            (_name(variable), index, e) for e in spread(evaluations)
        ]
        return self


def _name(variable: Any) -> str:
    return variable if isinstance(variable, str) else variable.name()
