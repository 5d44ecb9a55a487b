"""Readers, writers and op tables, one package for each file format."""
