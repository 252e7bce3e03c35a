"""How the optimizer given to `shard` is run: by a built-in rule, or by its own code."""
