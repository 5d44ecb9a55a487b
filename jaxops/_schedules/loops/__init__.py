"""Loops of any length that every transformation applies to."""
