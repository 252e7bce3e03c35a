"""A model's tensors and modules, as the engine sees them."""
