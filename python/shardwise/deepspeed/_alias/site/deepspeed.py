"""Puts `shardwise.deepspeed` in its own place."""

from shardwise.deepspeed._alias import install

install()
