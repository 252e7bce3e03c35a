"""Shards a model's parameters while it is built, before there is an engine to hold them."""
