"""Ops on each element, and conversions to Python values."""
