"""The `deepspeed` command, on top of torchrun."""
