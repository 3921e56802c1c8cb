"""The objects that a function can reach or is given, and whether they have changed."""
