"""The ways in which scalelab fails."""


class _Explained(BaseException):
    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of scalelab's own frames. The message names the cause."""
        return [f"{type(self).__name__}: {self}", *getattr(self, "__notes__", [])]


class BadInput(_Explained, ValueError):
    """Something that the user gave cannot be used. The command line exits with status 2."""


class Lacking(BadInput):
    """What was asked for needs an optional package."""


class Interrupted(_Explained, KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button."""


class RunFailed(_Explained, RuntimeError):
    """A measurement or a rendering failed. The command line exits with status 1."""
