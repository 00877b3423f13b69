"""The ways in which scalelab fails."""


class BadInput(ValueError):
    """Something that the user gave cannot be used. The command line exits with status 2."""


class Lacking(BadInput):
    """What was asked for needs an optional package."""


class RunFailed(RuntimeError):
    """A measurement or a rendering failed. The command line exits with status 1."""
