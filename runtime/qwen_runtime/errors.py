"""The errors that users are meant to read. Each message is one line."""


class QwenOnnxError(RuntimeError):
    """The work could not be done; the message names the cause."""


class InputError(QwenOnnxError, ValueError):
    """A prompt, option or file given by the caller cannot be used."""


class NoGpuError(QwenOnnxError):
    """CUDA is installed but did not start."""


class ContextFullError(InputError):
    """The prompt does not fit the context. Both lengths are 0 unless it is a prompt to be answered."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context
