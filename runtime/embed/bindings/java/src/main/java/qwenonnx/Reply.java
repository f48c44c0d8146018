package qwenonnx;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.google.gson.ToNumberPolicy;
import com.sun.jna.Pointer;
import java.util.Iterator;
import java.util.Objects;
import java.util.stream.Stream;

/** The events of one answer, which can be read once. It closes itself at their end. */
public final class Reply implements Iterable<Event>, AutoCloseable {
  private static final Gson JSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .setObjectToNumberStrategy(ToNumberPolicy.LONG_OR_DOUBLE)
          .create();

  private final Handle handle;

  Reply(Pointer reply) {
    handle = new Handle(reply, Api.C::qwen_free_reply);
  }

  public Stream<Event> stream() {
    return Stream.generate(this::next).takeWhile(Objects::nonNull).onClose(this::close);
  }

  @Override
  public Iterator<Event> iterator() {
    return stream().iterator();
  }

  /**
   * From any thread. The reply ends within one step of the model, as "cancelled". Interrupting the
   * reader does the same, at its next event.
   */
  public void cancel() {
    handle.use(
        reply -> {
          Api.C.qwen_cancel(reply);
          return null;
        },
        () -> null);
  }

  /** From any thread. */
  @Override
  public void close() {
    cancel();
    handle.close();
  }

  // An event is valid only until the next one is asked for.
  private synchronized Event next() {
    if (Thread.currentThread().isInterrupted()) {
      cancel();
    }
    String json = handle.use(Api.C::qwen_next, () -> null);
    if (json == null) {
      close();
      return null;
    }
    JsonObject event = JsonParser.parseString(json).getAsJsonObject();
    if (event.has("error")) {
      close();
      throw new QwenException(event.get("kind").getAsString(), event.get("error").getAsString());
    }
    return JSON.fromJson(event, Event.class);
  }
}
