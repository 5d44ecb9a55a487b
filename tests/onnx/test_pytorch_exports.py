"""Modules as `torch.onnx.export` writes them, against PyTorch's outputs and gradients."""

import jax
import numpy as np
import pytest

import jaxops
from tests.onnx.models import normal

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

SEQUENCES, IMAGES = [(2, 5, 8), (2, 9, 8)], [(1, 4, 9, 9), (3, 4, 9, 9)]
MODULES = {
    "lstm": (lambda nn: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), SEQUENCES),
    "gru": (lambda nn: nn.GRU(8, 6, 2, batch_first=True), SEQUENCES),
    "rnn": (lambda nn: nn.RNN(8, 6, nonlinearity="relu", batch_first=True), SEQUENCES),
    "transformer": (
        lambda nn: nn.Sequential(
            nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        ),
        [(2, 5, 8), (3, 5, 8)],  # the exporter fixes the length
    ),
    "vision": (
        lambda nn: nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect", groups=2),
            nn.GroupNorm(2, 8),
            nn.Hardswish(),
            nn.AvgPool2d(2, ceil_mode=True),
            nn.ConvTranspose2d(8, 8, 3, stride=2, padding=1, output_padding=1),
            nn.PReLU(),
            nn.PixelShuffle(2),
            nn.Upsample(scale_factor=1.5, mode="bicubic"),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.InstanceNorm2d(2, affine=True),
            nn.SiLU(),
        ),
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_export(name, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    make, (exported, fed) = MODULES[name]
    module, path = make(torch.nn).eval(), tmp_path / "model.onnx"
    free = {axis: f"n{axis}" for axis, (a, b) in enumerate(zip(exported, fed)) if a != b}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": free}}
    torch.onnx.export(module, (torch.zeros(exported),), path, dynamo=False, **names)

    x = torch.tensor(normal(*fed), requires_grad=True)
    y = jax.tree.leaves(module(x))[0]
    cotangent = normal(*y.shape, seed=1)
    y.backward(torch.tensor(cotangent))

    model = jaxops.load(path, outputs=["y"])

    @jax.jit
    def forward_and_back(params, x):
        y, pull_back = jax.vjp(lambda x: model.apply(params, x)["y"], x)
        return y, *pull_back(cotangent)

    for ours, theirs in zip(forward_and_back(model.params, normal(*fed)), (y, x.grad)):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-4)
