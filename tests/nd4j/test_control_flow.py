import jax
import numpy as np
import pytest

import jaxops
from jaxops import nd4j
from jaxops.nd4j import DataType, Enter, Exit, Merge, NextIteration, SameDiff, Switch
from tests.nd4j.references import check_gradients, close
from tests.samediff.loader_rules import check_loadable, properties_of


def test_a_frame_wired_by_hand_is_one_while_loop():
    sd = SameDiff.create()
    x, limit = sd.placeHolder("x", DataType.FLOAT), sd.constant(100.0)
    entered, bound = Enter(sd, "loop", x), Enter(sd, "loop", limit)
    assert (entered.isConstant(), bound.isConstant(), entered.getFrameName()) == (
        False,
        True,
        "loop",
    )
    merge = Merge(sd, entered.outputVariable(), entered.outputVariable())
    value = merge.outputVariable()
    leaving, staying = Switch(sd, value, value.lt(bound.outputVariable())).outputVariables()
    merge.replaceArg(1, NextIteration(sd, staying.mul(2)).outputVariable())
    result = Exit(sd, leaving).outputVariable().rename("y")
    assert result.eval({"x": 1}) == 128
    assert sd.calculateGradients({"x": 1}, "x") == {"x": 128}
    model = sd.toModel("y")
    assert jax.jit(model.apply).lower({}, {"x": 1.0}).as_text().count("stablehlo.while") == 1


def test_the_compat_ops_by_themselves():
    sd, x = SameDiff.create(), np.float32([1, 2])
    op = NextIteration(sd, sd.var("x", x))
    assert (op.OP_NAME, op.OP_NUM, op.opName(), op.tensorflowName()) == (
        "next_iteration",
        80,
        "next_iteration",
        "NextIteration",
    )
    assert (op.opType(), op.getNumOutputs(), op.getFrameName()) == (nd4j.OpType.LOGIC, 1, None)
    assert nd4j.LoopCond().opType() is nd4j.OpType.LOOP_COND
    close(op.outputVariable().eval(), x)
    close(op.doDiff([sd.constant(3 * x)])[0].eval(), 3 * x)
    close(nd4j.Nd4j.exec(NextIteration(x))[0], x)
    assert nd4j.Nd4j.exec(Switch(x, np.True_))[0] is None
    assert [o.shape for o in Switch(x, np.True_).calculateOutputShape()] == [(2,), (2,)]
    with pytest.raises(nd4j.UnsupportedOperationException):
        op.calculateOutputShape()
    with pytest.raises(nd4j.NullPointerException, match="frameName"):
        op.setFrameName(None)
    for bad, types in (
        (op, []),
        (Merge(), [DataType.INT, DataType.FLOAT]),
        (Switch(), [DataType.FLOAT] * 2),
    ):
        with pytest.raises(nd4j.IllegalStateException, match=str(bad)):
            bad.calculateOutputDataTypes(types)


def nested(sd):
    """A conditional inside a loop inside a loop, all reading `w` from outside."""
    x, w = sd.placeHolder("x", DataType.DOUBLE, 2), sd.var("w", np.array([0.7, 1.3]))

    def step(sd, v):
        (k, h) = v
        return [
            k + 1,
            sd.ifCond(lambda sd: k.eq(1), lambda sd: sd.math.sin(h) * w, lambda sd: h + w * w),
        ]

    def outer(sd, v):
        return [sd.whileLoop([sd.constant(0), v[0]], lambda sd, u: u[0] < 3, step)[1] + x]

    (y,) = sd.whileLoop(["y"], "outer", [x], lambda sd, v: v[0].sum() < 9, outer)
    y.markAsLoss()


def nested_in_python(x, w):
    h = x
    while h.sum() < 9:
        for k in range(3):
            h = np.sin(h) * w if k == 1 else h + w * w
        h = h + x
    return h


def test_nested_loops_and_branches_before_and_after_saving(tmp_path):
    feeds = {"x": np.array([2.9, 3.4])}
    with jax.enable_x64():
        nested(sd := SameDiff.create())
        sd.save(tmp_path / "nested.fb")
        for graph in (sd, SameDiff.load(tmp_path / "nested.fb")):
            close(
                graph.outputSingle(feeds, "y"), nested_in_python(feeds["x"], np.array([0.7, 1.3]))
            )
        check_gradients(sd, feeds, "x", "w")
    nodes = check_loadable(tmp_path / "nested.fb")["nodes"]
    enters = [
        (*map(properties_of(n).get, ("frameName", "isConstant")), *n["extraInteger"])
        for n in nodes
        if n["opName"] == "enter"
    ]
    # `w` passes through one constant Enter at each level, and `x` through one at the outer level.
    constant = sorted(frame for (_, frame), (_, flag), _ in enters if flag)
    assert constant.count("outer/body/while") == 1 and set(constant) == {
        "outer",
        "outer/body/while",
    }
    assert len({(frame, number) for frame, _, number in enters}) == 2


def test_a_loop_may_run_no_times_and_frames_get_their_own_names():
    sd = SameDiff.create()
    x = sd.var("x", np.float32(-1))
    for _ in range(2):
        (x,) = sd.whileLoop([x], lambda sd, v: v[0] > 0, lambda sd, v: [sd.math.log(v[0])])
    assert x.name() == "while_1/exit" and x.eval() == -1
    assert sd.calculateGradients({}, "x") == {"x": 1}
    assert [name for name in sd.outputAll({}) if name.startswith("while/")] == [
        "while/enter",
        "while/exit",
    ]


@pytest.mark.parametrize(("x", "value", "gradient"), [(4.0, 2.0, 0.25), (-4.0, 7.0, 0.0)])
def test_only_the_branch_taken_counts(x, value, gradient):
    sd = SameDiff.create()
    fed = sd.placeHolder("x", DataType.FLOAT)
    y = sd.ifCond(
        "y", "choice", lambda sd: fed > 0, lambda sd: sd.math.sqrt(fed), lambda sd: sd.constant(7.0)
    )
    assert sd.hasVariable("choice/trueBody/sqrt") and y.eval({"x": x}) == value
    assert sd.calculateGradients({"x": x}, "x") == {"x": gradient}


def test_switch_and_merge_by_hand():
    sd = SameDiff.create()
    if_false, if_true = sd.switchOp(sd.constant(3.0), sd.placeHolder("p", DataType.BOOL))
    y = sd.merge("y", if_false.neg(), if_true.add(1))
    assert [y.eval({"p": p}) for p in (False, True)] == [-3, 4]


def test_a_tensor_array_travels_along_its_flow_through_a_loop(tmp_path):
    def op(name, *inputs):
        return nd4j.DynamicCustomOp(name, sd, list(inputs)).outputVariables()

    sd = SameDiff.create()
    x = sd.var("x", np.float32([1, 2]))
    handle, flow = op("tensorarrayv3", sd.constant(1))

    def body(sd, v):
        step, flow = v
        return [step + 1, *op("tensorarraywritev3", handle, step, x.pow(step), flow)]

    _, flow = sd.whileLoop([sd.constant(0), flow], lambda sd, v: v[0] < 3, body)
    op("tensorarraygatherv3", handle, sd.constant([-1]), flow)[0].rename("powers").markAsLoss()
    sd.save(tmp_path / "list.fb")
    sd = SameDiff.load(tmp_path / "list.fb")
    assert sd.outputSingle({}, "powers").tolist() == [[1, 1], [1, 2], [1, 4]]
    assert sd.calculateGradients({}, "x")["x"].tolist() == [3, 5]


def test_bad_lambdas_leave_the_graph_as_it_was():
    sd = SameDiff.create()
    x = sd.var("x", np.float32(1))
    for build, message in (
        (lambda: sd.whileLoop([x], lambda sd, v: v[0], lambda sd, v: v), "`cond` must give a BOOL"),
        (
            lambda: sd.whileLoop([x], lambda sd, v: v[0] < 1, lambda sd, v: v * 2),
            "`body` must give",
        ),
        (
            lambda: sd.ifCond(lambda sd: x < 1, lambda sd: x, lambda sd: x < 2),
            "`trueBody` must give",
        ),
    ):
        with pytest.raises(nd4j.IllegalStateException, match=message):
            build()
    assert (sd.variables(), sd.ops(), x.neg().name()) == ([x], [], "neg")


def test_loops_nested_past_the_limit_are_refused(tmp_path):
    sd = SameDiff.create()
    value = sd.constant(1.0)
    for depth in range(1000):
        value = Enter(sd, f"frame{depth}", value, False).outputVariable()
    for _ in range(1000):
        value = Exit(sd, value).outputVariable()
    sd.save(tmp_path / "deep.fb")
    with pytest.raises(jaxops.ModelError, match="max_depth"):
        jaxops.load(tmp_path / "deep.fb")
