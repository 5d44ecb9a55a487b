"""Convolution and pooling. `jaxops.conv` is their public face."""
