"""Stage 3: the module hooks and the memory through which the engine gathers weights."""
