package qwenonnx;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.sun.jna.Pointer;
import java.nio.file.Path;
import java.util.Map;

/**
 * An export in memory. Threads may share it. Options and requests are maps, or whatever else Gson
 * writes.
 */
public final class Model implements AutoCloseable {
  private static final Gson JSON = new GsonBuilder().serializeNulls().create();

  private final Handle handle;

  public Model(Path path) {
    this(path, Map.of());
  }

  public Model(Path path, Object options) {
    Pointer model =
        Api.checked(error -> Api.C.qwen_open(path.toString(), JSON.toJson(options), error));
    handle = new Handle(model, Api.C::qwen_close);
  }

  /** Checks the request. The model runs as the reply is read. */
  public Reply generate(Object request) {
    String json = JSON.toJson(request);
    SchemaOrder.check(request, false);
    return new Reply(
        Api.checked(
            error -> handle.use(model -> Api.C.qwen_start(model, json, error), Model::closed)));
  }

  /** Runs info, tokenize, detokenize, embed or rerank. */
  public JsonObject call(String name, Object request) {
    if (name.contains("\0")) {
      throw new QwenException("a name cannot hold NUL");
    }
    String json = JSON.toJson(request);
    Pointer answer =
        Api.checked(
            error -> handle.use(model -> Api.C.qwen_call(model, name, json, error), Model::closed));
    return JsonParser.parseString(Api.take(answer)).getAsJsonObject();
  }

  /** Frees the weights and the cache. An open reply then ends with a {@link QwenException}. */
  @Override
  public void close() {
    handle.close();
  }

  private static Pointer closed() {
    throw new QwenException("cancelled", "the model is closed");
  }
}
