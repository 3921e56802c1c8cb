"""What rules share and that is no rule."""
