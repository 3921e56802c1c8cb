"""Code that runs inside a pass, on its values: branches, loops, inner maps and autograd."""
