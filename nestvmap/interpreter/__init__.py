"""What runs the user's function on per-example values, op by op."""
