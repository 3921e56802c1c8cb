"""Python's own functions in a pass. `docs/python.md` says what users can rely on.

`len`, `int`, `float`, `min`, `max` and `math.*` demand one real number, so no wrapper can pass
through them, and `type` or `hasattr` would see through one. Such calls get a twin of the function.

`twins` and `guards` have those, and `shadows` puts them in place. `survey` knows where, from the
`clues` in the code, and `lender` runs all this for one pass. `sites` reads what a frame is about to
do, and `text` acts on that. `items` serves the identity and attributes of the caller's own objects.
"""
