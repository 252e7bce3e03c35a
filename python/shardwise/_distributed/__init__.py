"""The core's Communicator on torch.distributed, and starting ranks."""
