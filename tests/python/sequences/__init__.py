"""Random sequences of ordinary calls, run under shardwise and in plain PyTorch.

To cover a new call, add a class to `calls.py` and a strategy for it to `strategies.py`.
"""
