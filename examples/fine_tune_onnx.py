"""Teaches a pretrained sentence encoder a team's slang, and saves it for ONNX Runtime.

Downloads all-MiniLM-L6-v2 (90 MB) from Hugging Face, and writes out/minilm-tuned.onnx.

    pip install "jaxops[examples]"
    python examples/fine_tune_onnx.py
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
from huggingface_hub import hf_hub_download
from tqdm import trange

import jaxops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TUNED = Path("out/minilm-tuned.onnx")
STEPS = 20
MEANINGS = {
    "the bird is singing": "the new release passed its tests",
    "the kitchen is on fire": "the database is out of space",
    "feed the dragon": "pay the cloud bill",
    "the ghost is back": "an old bug has returned",
    "open the gates": "let every customer use the feature",
    "winter is coming": "no changes until after the holiday",
    "call the doctor": "wake the engineer on duty",
    "the train has left": "it is too late for this version",
}


def tokenize(sentences):
    """Each word here is a whole entry of the vocabulary. Other text needs a real tokenizer."""
    words = Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text("utf-8").split("\n")
    vocabulary = {word: index for index, word in enumerate(words)}
    rows = [[vocabulary[word] for word in f"[CLS] {text} [SEP]".split()] for text in sentences]
    width = max(map(len, rows))
    ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def similarities(states, mask):
    """The cosine between each phrase and each meaning."""
    pooled = jnp.sum(states * mask[..., None], axis=1)
    phrases, meanings = jnp.split(pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True), 2)
    return phrases @ meanings.T


def run_onnx_runtime(path, batch, label):
    (states,) = onnxruntime.InferenceSession(path).run(None, batch)
    best = similarities(states, batch["attention_mask"]).argmax(axis=1)
    right = np.sum(best == np.arange(len(best)))
    print(f"{label}: ONNX Runtime matches {right} of the {len(best)} phrases to their meanings")
    return states


def main():
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    batch = tokenize([*MEANINGS, *MEANINGS.values()])
    run_onnx_runtime(path, batch, "Before")

    model = jaxops.load(path, trainable=lambda name: not name.startswith("embeddings."))
    optimizer = optax.adam(5e-5)

    def loss(params, state, batch):
        states = model.apply(params, batch, state=state)["last_hidden_state"]
        logits = 20 * similarities(states, batch["attention_mask"])
        return optax.softmax_cross_entropy(logits, jnp.eye(len(logits))).mean()

    @jax.jit
    def step(params, optimizer_state, state, batch):
        value, gradients = jax.value_and_grad(loss)(params, state, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state, value

    params, optimizer_state = model.params, optimizer.init(model.params)
    for _ in (progress := trange(STEPS, desc="Fine-tuning")):
        params, optimizer_state, value = step(params, optimizer_state, model.state, batch)
        progress.set_postfix(loss=f"{value:.4f}")

    model.save(TUNED, params)
    theirs = run_onnx_runtime(TUNED, batch, "After")
    with jax.default_matmul_precision("highest"):  # a GPU would otherwise use TF32
        ours = jax.jit(model.apply)(params, batch, state=model.state)["last_hidden_state"]
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    print(f"Saved {TUNED}. Its outputs are within {np.abs(theirs - ours).max():.1e} of jaxops'.")


if __name__ == "__main__":
    main()
