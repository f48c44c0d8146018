package qwenonnx;

import java.util.Arrays;

/** What the library refused or failed to do, in one line. */
public final class QwenException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** What a program can do about an error. */
  public enum Kind {
    BAD_REQUEST,
    CONTEXT_FULL,
    CANCELLED,
    DAMAGED_FILE,
    OUT_OF_MEMORY,
    FAILED
  }

  private final Kind kind;

  QwenException(String message) {
    this("bad_request", message);
  }

  QwenException(String kind, String message) {
    super(message);
    this.kind =
        Arrays.stream(Kind.values())
            .filter(each -> each.name().equalsIgnoreCase(kind))
            .findAny()
            .orElse(Kind.FAILED);
  }

  public Kind kind() {
    return kind;
  }
}
