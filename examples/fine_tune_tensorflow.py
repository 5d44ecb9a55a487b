"""Fine-tunes a frozen TensorFlow 1 `dynamic_rnn` without TensorFlow, and saves it back.

The model learnt centred digits, and fails on digits that are shifted two pixels to the right.
"""

from pathlib import Path

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm

import jaxops

MODEL = Path(__file__).parent / "digits_lstm" / "model.pb"
TUNED = Path("out") / "digits_lstm_shifted.pb"
TRAINING_IMAGES, STEPS, BATCH = 1400, 400, 64


def accuracy(model, images, labels):
    """On the digits that neither training nor fine-tuning sees."""
    logits = model({"images": images[TRAINING_IMAGES:]})["logits"]
    return np.mean(logits.argmax(-1) == labels[TRAINING_IMAGES:])


def fine_tune(model, images, labels):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))

    def loss(params, images, labels):
        logits = model.apply(params, {"images": images})["logits"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params, moments, images, labels):
        updates, moments = optimizer.update(jax.grad(loss)(params, images, labels), moments)
        return optax.apply_updates(params, updates), moments

    params, moments = model.params, optimizer.init(model.params)
    batches = np.random.default_rng(0).integers(TRAINING_IMAGES, size=(STEPS, BATCH))
    for batch in tqdm(batches, desc="Fine-tuning"):
        params, moments = step(params, moments, images[batch], labels[batch])
    return params


def main():
    digits = load_digits()
    centred, labels = digits.images.astype(np.float32) / 16, digits.target
    shifted = np.roll(centred, 2, axis=2)

    model = jaxops.load(MODEL, outputs=["logits"])
    print(f"Centred digits:         {accuracy(model, centred, labels):.1%}")
    print(f"Shifted digits, before: {accuracy(model, shifted, labels):.1%}")
    model.save(TUNED, fine_tune(model, shifted, labels))
    tuned = jaxops.load(TUNED, outputs=["logits"])
    print(f"Shifted digits, after:  {accuracy(tuned, shifted, labels):.1%}")
    print(f"Saved {TUNED}, which TensorFlow can load too.")


if __name__ == "__main__":
    main()
