"""Ops that rearrange elements without looking at them."""
