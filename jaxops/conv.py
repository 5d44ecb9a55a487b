"""Convolution and pooling over one, two or three spatial axes, with weights in TensorFlow's layout.

Each op takes its rank from `x`. Its forms ending in `1d`, `2d` and `3d` insist on that rank.
"""

from jaxops._conv.convolution import conv, conv_transpose, depthwise_conv, separable_conv
from jaxops._conv.geometry import of_rank as _of_rank
from jaxops._conv.pooling import avg_pool, max_pool

__all__ = [
    "avg_pool", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "conv", "conv1d", "conv2d", "conv3d",
    "conv_transpose", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "depthwise_conv", "depthwise_conv1d", "depthwise_conv2d", "depthwise_conv3d",
    "max_pool", "max_pool1d", "max_pool2d", "max_pool3d",
    "separable_conv", "separable_conv1d", "separable_conv2d", "separable_conv3d",
]  # fmt: skip

conv1d = _of_rank(1, conv)
conv2d = _of_rank(2, conv)
conv3d = _of_rank(3, conv)

depthwise_conv1d = _of_rank(1, depthwise_conv)
depthwise_conv2d = _of_rank(2, depthwise_conv)
depthwise_conv3d = _of_rank(3, depthwise_conv)

separable_conv1d = _of_rank(1, separable_conv)
separable_conv2d = _of_rank(2, separable_conv)
separable_conv3d = _of_rank(3, separable_conv)

conv_transpose1d = _of_rank(1, conv_transpose)
conv_transpose2d = _of_rank(2, conv_transpose)
conv_transpose3d = _of_rank(3, conv_transpose)

max_pool1d = _of_rank(1, max_pool)
max_pool2d = _of_rank(2, max_pool)
max_pool3d = _of_rank(3, max_pool)

avg_pool1d = _of_rank(1, avg_pool)
avg_pool2d = _of_rank(2, avg_pool)
avg_pool3d = _of_rank(3, avg_pool)
