"""Which tensors share memory, who owns it, and what may be written."""
