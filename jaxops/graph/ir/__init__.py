"""Nodes, values, limits and errors: plain data."""
