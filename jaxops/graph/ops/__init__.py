"""Maths that more than one format needs, written once."""
