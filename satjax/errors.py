"""Errors that end a command with a short message, and no traceback."""


class UserError(Exception):
    """A mistake in the user's files or options. The message names the cause and the remedy."""

    status = 2


class RunError(UserError):
    """A fault of the machines, such as a full disk or a lost peer."""

    status = 1


class SharedError(UserError):
    """An error that every process of a run raises at once. Only the first prints it."""

    def __init__(self, status: int, message: str):
        super().__init__(message)
        self.status = status
