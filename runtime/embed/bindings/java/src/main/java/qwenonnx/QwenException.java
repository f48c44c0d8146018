package qwenonnx;

/** What the library refused or failed to do, in one line. */
public final class QwenException extends RuntimeException {
  private static final long serialVersionUID = 1;

  QwenException(String message) {
    super(message);
  }
}
