"""The checks behind `shardwise doctor`: of one process's install, and of a job's ranks."""

from shardwise.cli._doctor.install import examine

__all__ = ["examine"]
