package qwenonnx;

import com.sun.jna.Pointer;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;

/**
 * A pointer that is freed once it is closed and no call uses it, which is the library's one rule.
 */
final class Handle {
  private final Pointer pointer;
  private final Consumer<Pointer> free;
  private int users = 1; // its owner, until it is closed
  private boolean closed;

  Handle(Pointer pointer, Consumer<Pointer> free) {
    this.pointer = pointer;
    this.free = free;
  }

  <T> T use(Function<Pointer, T> function, Supplier<T> ifClosed) {
    if (!acquire()) {
      return ifClosed.get();
    }
    try {
      return function.apply(pointer);
    } finally {
      release();
    }
  }

  synchronized void close() {
    if (!closed) {
      closed = true;
      release();
    }
  }

  private synchronized boolean acquire() {
    users += closed ? 0 : 1;
    return !closed;
  }

  private synchronized void release() {
    if (--users == 0) {
      free.accept(pointer);
    }
  }
}
