import jax
import numpy as np
import pytest

from jaxops import nd4j
from jaxops.nd4j import DataType, WeightInit

FAN_IN, FAN_OUT, MEAN = 10, 40, 25


@pytest.mark.parametrize(
    ("name", "fans", "variance", "limit"),
    [
        ("Uniform", [FAN_IN], None, FAN_IN**-0.5),
        ("Xavier", [FAN_IN, FAN_OUT], 1 / MEAN, None),
        ("XavierUniform", [FAN_IN, FAN_OUT], None, (3 / MEAN) ** 0.5),
        ("XavierFanIn", [FAN_IN], 1 / FAN_IN, None),
        ("Relu", [FAN_IN], 2 / FAN_IN, None),
        ("ReluUniform", [FAN_IN], None, (6 / FAN_IN) ** 0.5),
        ("SigmoidUniform", [FAN_IN, FAN_OUT], None, 4 * (3 / MEAN) ** 0.5),
        ("LecunUniform", [FAN_IN], None, 3 / FAN_IN**0.5),
        ("VarScalingNormalFanIn", [FAN_IN], 1 / FAN_IN, None),
        ("VarScalingNormalFanOut", [FAN_OUT], 1 / FAN_OUT, None),
        ("VarScalingNormalFanAvg", [FAN_IN, FAN_OUT], 1 / MEAN, None),
        ("VarScalingNormalUniformFanIn", [FAN_IN], None, 3 / FAN_IN**0.5),
        ("VarScalingNormalUniformFanOut", [FAN_OUT], None, 3 / FAN_OUT**0.5),
        ("VarScalingUniformFanAvg", [FAN_IN, FAN_OUT], None, 3 / MEAN**0.5),
    ],
)
def test_the_callers_fans_set_the_spread(name, fans, variance, limit):
    nd4j.Nd4j.getRandom().setSeed(0)
    values = np.asarray(
        getattr(nd4j, f"{name}InitScheme")("c", *fans).create(DataType.FLOAT, 20_000)
    )
    assert values.var() == pytest.approx(variance or limit**2 / 3, rel=0.04)
    assert limit is None or abs(values).max() == pytest.approx(limit, rel=0.01)


def test_the_fixed_schemes():
    constant = nd4j.ConstantInitScheme.builder().order("f").constant(3).build()
    assert (constant.order(), constant.type()) == ("f", WeightInit.ZERO)
    assert constant.create([2]).tolist() == [3, 3]
    assert nd4j.ZeroInitScheme().create(DataType.HALF, 1).dtype == np.float16
    assert nd4j.NDArraySupplierInitScheme(lambda: [1.5]).create(DataType.FLOAT, 7, 7).tolist() == [
        1.5
    ]
    assert nd4j.DistributionInitScheme("c", jax.random.exponential).create(50).min() > 0
    view = np.zeros(4, np.float32)
    assert np.shares_memory(nd4j.IdentityInitScheme("c").create([2, 2], view), view)
    assert view.tolist() == [1, 0, 0, 1]
    with pytest.raises(nd4j.IllegalStateException, match="square"):
        nd4j.IdentityInitScheme("c").create(2, 3)
    with pytest.raises(nd4j.IllegalArgumentException, match="fanOut"):
        nd4j.XavierInitScheme("c", 3)
