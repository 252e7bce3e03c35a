"""Finds out, by experiment, which tensors a custom optimizer must see together."""
