"""`shard`, and the optimizer that it returns."""
