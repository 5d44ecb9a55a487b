"""TensorFlow writes models as people do, checks jaxops' answers, and loads what jaxops saves."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from jaxops.formats.tensorflow._outputs import OUTPUT_NAMES
from jaxops.formats.tensorflow._reader import supported_ops

pytestmark = pytest.mark.peer

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
LENGTHS = np.int32([4, 1, 3])
TOKENS = np.int32([[3, 1, 4, 1, 0], [5, 0, 0, 0, 0], [2, 6, 5, 3, 5]])


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def close(actual, expected):
    assert_allclose(actual, expected, rtol=2e-4, atol=1e-5 * max(1, np.abs(expected).max()))


def differentiate(model, inputs, input_name="x"):
    """The one output, and the gradients of its sum of squares in the weights and one input."""

    def loss(params, inputs):
        (y,) = model.apply(params, inputs).values()
        return (y**2).sum(), y

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))
    (in_params, in_inputs), y = run(model.params, inputs)
    return y, in_params, in_inputs[input_name]


def tuned(model):
    return {name: 0.5 * value + 0.1 for name, value in model.params.items()}


def rnn_cells():
    return pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")


def dynamic_rnn(tf, x, lengths):
    cells = rnn_cells()
    stack = cells.MultiRNNCell([cells.LSTMCell(6, use_peepholes=True), cells.GRUCell(3)])
    return tf.compat.v1.nn.dynamic_rnn(stack, x, lengths, dtype=tf.float32)[0]


def bidirectional(tf, x, lengths):
    cells = rnn_cells().BasicLSTMCell(3), rnn_cells().BasicRNNCell(2)
    outputs, _ = tf.compat.v1.nn.bidirectional_dynamic_rnn(*cells, x, lengths, dtype=tf.float32)
    return tf.concat(outputs, -1)


def block_lstm(tf, x, lengths):
    shapes = {"w": [7, 12], "b": [12], "wci": [3], "wcf": [3], "wco": [3]}
    weights = {name: tf.compat.v1.get_variable(name, shape) for name, shape in shapes.items()}
    state = dict.fromkeys(("cs_prev", "h_prev"), tf.zeros([3, 3]))
    steps = tf.transpose(x, [1, 0, 2])
    return tf.raw_ops.BlockLSTM(seq_len_max=5, x=steps, use_peephole=True, **state, **weights).h


def cond_in_while(tf, x, lengths):
    w = tf.compat.v1.get_variable("w", [4, 4])

    def step(i, v):
        return i + 1, tf.cond(tf.reduce_sum(v[0]) > 0, lambda: tf.tanh(v @ w), lambda: v + x[:, i])

    return tf.while_loop(lambda i, _: i < tf.reduce_max(lengths), step, [0, x[:, 0]])[1]


def map_over_scan(tf, x, lengths):
    decay = tf.compat.v1.get_variable("decay", [])
    return tf.map_fn(lambda row: tf.scan(lambda total, v: decay * total + v, row, reverse=True), x)


def partitioned_embedding(tf, x, lengths):
    parts = tf.compat.v1.fixed_size_partitioner(2, axis=1)
    table = tf.compat.v1.get_variable("table", [200, 4], partitioner=parts)
    return x * tf.gather(tf.convert_to_tensor(table), lengths)[:, None]


@pytest.fixture(params=["frames and reference variables", "functions and resources"])
def v1(request, tf):
    old = request.param.startswith("frames")
    tf.compat.v1.disable_control_flow_v2() if old else tf.compat.v1.enable_control_flow_v2()
    with tf.Graph().as_default(), tf.compat.v1.variable_scope("", use_resource=not old):
        tf.compat.v1.set_random_seed(0)
        yield tf.compat.v1
    tf.compat.v1.enable_control_flow_v2()


def run_version_1(v1, kind, path):
    with v1.Graph().as_default(), v1.Session() as session:
        if kind == "saved_model":
            v1.saved_model.load(session, ["serve"], str(path))
        elif kind == "checkpoint":
            v1.train.import_meta_graph(f"{path}.meta").restore(session, str(path))
        else:
            v1.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
        return session.run("y:0", {"x:0": X, "lengths:0": LENGTHS})


@pytest.mark.parametrize(
    "build",
    [dynamic_rnn, bidirectional, block_lstm, cond_in_while, map_over_scan, partitioned_embedding],
)
def test_a_version_1_training_graph_in_each_kind_of_file(tf, v1, build, tmp_path):
    x = v1.placeholder(tf.float32, [None, None, 4], name="x")
    lengths = v1.placeholder(tf.int32, [None], name="lengths")
    y = tf.identity(build(tf, x, lengths), name="y")
    loss, variables = tf.reduce_sum(y**2), v1.trainable_variables()
    gradients = [*map(tf.convert_to_tensor, tf.gradients(loss, [x, *variables]))]
    v1.train.AdamOptimizer().apply_gradients(zip(gradients[1:], variables))
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        expected, (in_x, *in_variables) = session.run([y, gradients], {x: X, lengths: LENGTHS})
        v1.train.Saver(sharded=True).save(session, str(tmp_path / "checkpoint"), write_state=False)
        feeds = {"x": x, "lengths": lengths}
        v1.saved_model.simple_save(session, str(tmp_path / "saved_model"), feeds, {"y": y})
        frozen = v1.graph_util.convert_variables_to_constants(
            session, session.graph_def, ["y", "lengths"]
        )
        (tmp_path / "frozen").write_bytes(frozen.SerializeToString())

    inputs = {"x": X, "lengths": LENGTHS}
    for kind in ("frozen", "saved_model", "checkpoint"):
        model = jaxops.load(tmp_path / kind, outputs=["y"])
        actual, in_params, in_input = differentiate(model, inputs)
        assert set(model.params) == {variable.op.name for variable in variables}
        close(actual, expected)
        close(in_input, in_x)
        for variable, gradient in zip(variables, in_variables):
            close(in_params[variable.op.name], gradient)
        saved = tmp_path / "tuned" / f"a {kind}"
        model.save(saved, tuned(model))
        close(run_version_1(v1, kind, saved), model.apply(tuned(model), inputs)["y"])


def test_version_1_updates_in_a_branch_and_a_loop(tf, v1, tmp_path):
    x = v1.placeholder(tf.float32, [None, 5, 4], name="x")
    training = v1.placeholder_with_default(False, [], name="training")
    mean = v1.get_variable("mean", initializer=tf.zeros(4), trainable=False)
    steps = v1.get_variable("steps", initializer=0, trainable=False)

    def update():
        with tf.control_dependencies([mean.assign_sub(0.5 * (mean - tf.reduce_mean(x, [0, 1])))]):
            return x * 2

    def step(i, total):
        return i + 1, total + tf.cast(steps.assign_add(i + 1), tf.float32)

    start = [0, tf.cond(training, update, lambda: x - mean)]
    _, total = tf.while_loop(lambda i, _: i < 3, step, start, parallel_iterations=1)
    y = tf.identity(total, name="y")
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        model = jaxops.load(v1.train.Saver().save(session, str(tmp_path / "model")))
        assert list(model.outputs) == ["y:0"]
        run, state = jax.jit(model.apply, static_argnames="return_state"), model.state
        for flag in (True, True, False):
            results, state = run({}, {"x": X, "training": flag}, state=state, return_state=True)
            close(results["y:0"], session.run(y, {x: X, training: flag}))
        close(state["mean"], session.run(mean))
        assert state["steps"] == session.run(steps) == 18


def test_a_saved_model_without_a_signature(tf, tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    with pytest.raises(jaxops.ModelError, match="no signature"):
        jaxops.load(tmp_path)


def masked_lstm(layers):
    return TOKENS, [layers.Embedding(7, 4, mask_zero=True), layers.LSTM(3), layers.Dense(2)]


def masked_bigru(layers):
    gru = layers.Bidirectional(layers.GRU(3, return_sequences=True))
    return X * (TOKENS[..., None] > 0), [layers.Masking(), gru, layers.SimpleRNN(2)]


def normalised_convolutions(layers):
    first = [layers.Conv2D(3, 2), layers.BatchNormalization(), layers.Dropout(0.5)]
    return X[..., None], [*first, layers.Flatten(), layers.BatchNormalization(), layers.Dense(2)]


def attention(layers):
    heads = layers.MultiHeadAttention(2, 3)
    return X, [lambda x: heads(x, x, use_causal_mask=True), layers.LayerNormalization()]


@pytest.mark.parametrize("build", [masked_lstm, masked_bigru, normalised_convolutions, attention])
@pytest.mark.parametrize("library", ["tf_keras", "keras"])
def test_keras_exported_and_frozen(tf, library, build, tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras = pytest.importorskip(library)
    keras.utils.set_random_seed(0)
    x, layers = build(keras.layers)
    y = start = keras.Input(x.shape[1:], dtype=x.dtype.name, name="x")
    for layer in layers:
        y = layer(y)
    network = keras.Model(start, y)
    network.set_weights([weight + 0.1 for weight in network.get_weights()])
    variables = [getattr(v, "_value", v) for v in network.trainable_variables]
    with tf.GradientTape() as tape:
        expected = network(x)
        loss = tf.reduce_sum(expected**2)
    gradients = [*map(tf.convert_to_tensor, tape.gradient(loss, variables))]

    folder = tmp_path / "saved"
    network.export(str(folder), verbose=False) if library == "keras" else network.save(folder)
    model = jaxops.load(folder)
    actual, in_params, _ = differentiate(model, {"x": x})
    close(actual, expected)
    names = [variable.name.removesuffix(":0") for variable in variables]
    assert set(model.params) == set(names)
    for name, gradient in zip(names, gradients):
        close(in_params[name], gradient)
    model.save(folder, tuned(model))
    reloaded = tf.saved_model.load(str(folder))
    (served,) = reloaded.signatures["serving_default"](x=tf.constant(x)).values()
    close(served, *model.apply(tuned(model), {"x": x}).values())
    by_name = {variable.name.removesuffix(":0"): variable for variable in reloaded.variables}
    for name, value in tuned(model).items():
        close(by_name[name], value)

    traced = tf.function(lambda x: network(x)).get_concrete_function(
        tf.TensorSpec.from_tensor(tf.constant(x), "x")
    )
    for lower in (False, True):
        frozen = convert_variables_to_constants_v2(traced, lower_control_flow=lower)
        tf.io.write_graph(frozen.graph, str(tmp_path), "frozen", as_text=lower)
        model = jaxops.load(tmp_path / "frozen")
        close(model({"x": x})["Identity:0"], expected)
        assert sorted(p.shape for p in model.params.values()) == sorted(
            tuple(v.shape) for v in variables
        )


def test_a_module_with_counters_lists_and_nameless_variables(tf, tmp_path):
    module = tf.Module()
    module.scale, module.shift = tf.Variable(1.5), tf.Variable([0.1, 0.2, 0.3, 0.4])
    module.seen = tf.Variable(tf.zeros(2), trainable=False, name="seen")

    @tf.function(input_signature=[tf.TensorSpec([None, None, 4], name="x")])
    def serve(x):
        rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for i in tf.range(tf.shape(x)[0]):
            if tf.reduce_sum(x[i]) > 0:
                module.seen.scatter_nd_add([[1]], [1.0])
            row = tf.switch_case(i, [lambda: x[0] * module.scale, lambda: x[1] + module.shift])
            rows = rows.write(i, row + module.seen[1])
        module.seen[0].assign(module.seen[0] + 1)
        return {"y": rows.stack() * module.seen[0]}

    tf.saved_model.save(module, str(tmp_path), serve)
    model = jaxops.load(tmp_path)
    assert set(model.params) == {"Variable", "Variable_1"}
    step = jax.jit(
        lambda state: model.apply(model.params, {"x": X}, state=state, return_state=True)
    )
    state = model.state
    for _ in range(3):
        results, state = step(state)
        close(results["y"], serve(X)["y"])
    close(state["seen"], module.seen)
    model.save(tmp_path, model.params, state)
    close(tf.saved_model.load(str(tmp_path)).seen, module.seen)


def test_a_checkpoint_of_many_shards_and_index_blocks(tf, tmp_path):
    v1, count = tf.compat.v1, 300
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as run:
        variables = []
        for k in range(count):
            with tf.device(f"/cpu:{k % 2}"):
                variables.append(v1.Variable(float(k), name=f"{k}{'long' * 300}"))
        tf.stack(variables, name="y")
        run.run(v1.global_variables_initializer())
        v1.train.Saver(sharded=True).save(run, str(tmp_path / "model"))
    assert (tmp_path / "model.data-00001-of-00002").exists()
    assert (tmp_path / "model.index").stat().st_size > 2**18
    model = jaxops.load(tmp_path)
    close(model({})["y:0"], np.arange(count))
    model.save(tmp_path / "tuned", tuned(model))
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(tmp_path / "tuned"))
    for name, value in tuned(model).items():
        assert reader.get_tensor(name) == value


def test_output_names_agree_with_tensorflows_definitions(tf):
    from tensorflow.python.framework import op_def_registry

    for op_type in {*supported_ops(), *OUTPUT_NAMES}:
        if (definition := op_def_registry.get(op_type)) is not None:
            names = tuple(output.name for output in definition.output_arg)
            assert OUTPUT_NAMES.get(op_type, names[:1]) == names, op_type


@pytest.mark.parametrize("tensorflow_first", [False, True])
def test_both_libraries_share_a_process(tf, models, tensorflow_first):
    steps = [
        "import jaxops; jaxops.load(sys.argv[1])",
        "import tensorflow as tf; tf.saved_model.load(sys.argv[1])",
    ]
    script = "; ".join(["import sys", *(steps[::-1] if tensorflow_first else steps)])
    subprocess.run([sys.executable, "-c", script, models / "saved_model_v2"], check=True)
