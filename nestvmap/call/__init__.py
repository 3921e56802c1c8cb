"""One call: its arguments, the passes that it takes, and its results."""
