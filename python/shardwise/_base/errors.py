"""The errors of shardwise. The C++ core raises these too."""


class Error(RuntimeError):
    """The base of every error that shardwise raises."""

    __module__ = "shardwise"


class InvalidInput(Error, ValueError):
    """A request that cannot be honoured. Weights and optimizer state are as they were."""

    __module__ = "shardwise"


class CommunicationError(Error):
    """A rank died or did not arrive in time. The optimizer refuses all further work."""

    __module__ = "shardwise"


class NonFiniteError(Error):
    """Gradients stayed non-finite for too many steps in a row."""

    __module__ = "shardwise"
