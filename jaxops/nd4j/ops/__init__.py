"""The op classes and their configurations. They hold arguments, and no maths."""
