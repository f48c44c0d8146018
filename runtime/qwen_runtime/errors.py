"""The errors that users are meant to read. Each message is one line."""


class QwenOnnxError(RuntimeError):
    """The work could not be done; the message names the cause."""


class InputError(QwenOnnxError, ValueError):
    """A prompt, option or file given by the caller cannot be used."""


class NoGpuError(QwenOnnxError):
    """A GPU's provider is installed, but did not start."""


class ContextFullError(InputError):
    """The prompt is past a limit that a shorter one would keep to. The lengths are 0 unless that is the context."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context
