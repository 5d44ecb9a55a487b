"""Trains and freezes `model.pb`, a TensorFlow 1 `dynamic_rnn` that reads a digit row by row.

It needs `tensorflow` and `tf_keras`. The example that loads the model needs neither.
"""

from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits
from tf_keras.src.layers.rnn.legacy_cells import LSTMCell

TRAINING_IMAGES = 1400

tf.disable_v2_behavior()
tf.set_random_seed(0)
images = tf.placeholder(tf.float32, [None, 8, 8], name="images")
labels = tf.placeholder(tf.int32, [None])
_, state = tf.nn.dynamic_rnn(LSTMCell(48), images, dtype=tf.float32)
kernel, bias = tf.get_variable("head/kernel", [48, 10]), tf.get_variable("head/bias", [10])
logits = tf.add(state.h @ kernel, bias, name="logits")
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
step = tf.train.AdamOptimizer(0.01).minimize(loss)

digits = load_digits()
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for batch in np.random.default_rng(0).integers(TRAINING_IMAGES, size=(1000, 64)):
        session.run(step, {images: digits.images[batch] / 16, labels: digits.target[batch]})
    frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["logits"])
Path(__file__).with_name("model.pb").write_bytes(frozen.SerializeToString())
