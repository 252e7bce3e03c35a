"""shardwise on a GPU, beside a device copy, plain PyTorch and DDP."""
