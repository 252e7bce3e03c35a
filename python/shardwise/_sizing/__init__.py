"""Which settings of `shard` fit a model into the ranks' memory. Nothing is allocated or sent."""
