// java Drive.java MODEL REQUESTS.json: prints what test_bindings.py checks.

import com.google.gson.FieldNamingPolicy;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import qwenonnx.Model;
import qwenonnx.QwenException;
import qwenonnx.Reply;

class Drive {
  static final Consumer<Reply> NOTHING = reply -> {};
  static JsonObject requests;
  static Model model;

  static List<Object> read(String name, Consumer<Reply> first, Consumer<Reply> each) {
    List<Object> events = new ArrayList<>();
    try (Reply reply = model.generate(requests.get(name))) {
      first.accept(reply);
      for (var event : reply) {
        events.add(event);
        each.accept(reply);
      }
    } catch (QwenException error) {
      events.add(Map.of("error", error.getMessage(), "kind", error.kind()));
    }
    return events;
  }

  public static void main(String[] arguments) throws Exception {
    requests = JsonParser.parseString(Files.readString(Path.of(arguments[1]))).getAsJsonObject();
    model = new Model(Path.of(arguments[0]), Map.of("threads", 1));
    Map<String, Object> seen = new HashMap<>();
    for (String name : List.of("chat", "unicode", "tool", "unknown", "overlong", "shortened")) {
      seen.put(name, read(name, NOTHING, NOTHING));
    }
    read("endless", NOTHING, Reply::close);
    var pool = Executors.newCachedThreadPool();
    Callable<Object> chat = () -> read("chat", NOTHING, NOTHING);
    List<Object> together = new ArrayList<>();
    for (var future : pool.invokeAll(Collections.nCopies(6, chat))) {
      together.add(future.get());
    }
    seen.put("together", together);
    var fields = Map.of("reasons", Map.of("const", 1), "answer", Map.of("const", 2));
    try {
      model.generate(Map.of("prompt", "Hi", "json_schema", Map.of("properties", fields))).close();
    } catch (QwenException error) {
      seen.put("unordered", error.getMessage());
    }
    seen.put("ordered", read("ordered", NOTHING, NOTHING));
    seen.put("tokenize", model.call("tokenize", requests.get("unicode")));
    seen.put("info", model.call("info", Map.of()));
    seen.put(
        "cancelled",
        pool.submit(() -> read("endless", NOTHING, reply -> Thread.currentThread().interrupt()))
            .get());
    var soon = CompletableFuture.delayedExecutor(200, TimeUnit.MILLISECONDS);
    seen.put("cancelled_waiting", read("silent", reply -> soon.execute(reply::cancel), NOTHING));
    var waiting = pool.submit(() -> read("silent", NOTHING, NOTHING));
    seen.put("closed", read("endless", NOTHING, reply -> model.close()));
    seen.put("closed_waiting", waiting.get());
    seen.put("after_close", read("chat", NOTHING, NOTHING));
    pool.shutdown();
    try {
      new Model(Path.of(arguments[0] + "é")).close();
    } catch (QwenException error) {
      seen.put("missing", error.getMessage());
    }
    model = new Model(Path.of(requests.get("seeing").getAsString()), requests.get("adapted"));
    seen.put("pictured", read("pictured", NOTHING, NOTHING));
    var json =
        new GsonBuilder().setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES);
    System.out.print(json.create().toJson(seen));
  }
}
