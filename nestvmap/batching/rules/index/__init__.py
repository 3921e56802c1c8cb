"""Reads and writes at places that tensors give."""
