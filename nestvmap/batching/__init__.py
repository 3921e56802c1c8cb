"""Per-example values, and the rules that compute on them."""
