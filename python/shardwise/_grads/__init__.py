"""From autograd to the engine, and what stays in `p.grad`."""
