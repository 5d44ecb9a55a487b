"""Fitting a graph: its configuration, updaters and weight schemes."""
