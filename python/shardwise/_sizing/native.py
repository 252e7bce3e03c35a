"""The C++ core without torch, which takes seconds to import."""

from importlib import import_module

try:
    from shardwise import _core as core
except ImportError:  # It lacks a library that torch brings along.
    import_module("torch")
    from shardwise import _core as core

__all__ = ["core"]
