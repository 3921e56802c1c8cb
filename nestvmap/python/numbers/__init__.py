"""Python's own functions in a pass. `docs/python.md` says what users can rely on.

`len`, `int`, `float`, `min`, `max` and `math.*` demand one real number, so no wrapper can pass
through them. Instead, the calls that have met a per-example value get a twin of the function.

`twins` has those, `shadows` puts them in place, `plans` remembers where, `lender` runs all this for
one pass, and `strict` serves the functions that accept nothing but a real number.
"""
