// An export on ONNX Runtime: its metadata, and greedy decoding. The cache grows: each present is
// the next past.

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.IntConsumer;
import java.util.stream.LongStream;

final class Model implements AutoCloseable {
  private static final int PREFILL_CHUNK = 256;

  private final OrtEnvironment environment = OrtEnvironment.getEnvironment();
  private final OrtSession session;
  private final Map<String, String> metadata;

  Model(Path path) throws IOException, OrtException {
    environment.setTelemetry(false);
    try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
      options.setMemoryPatternOptimization(false);
      options.setIntraOpNumThreads(Runtime.getRuntime().availableProcessors());
      session = environment.createSession(path.toString(), options);
    }
    metadata = session.getMetadata().getCustomMetadata();
    require(
        List.of("1", "2").contains(entry("format_version")),
        "not written by export-onnx, or by a newer one");
    require(entry("cache_type").equals("float32"), "this host runs CPU exports only");
    require(
        List.of("", "generate").contains(entry("task")), "this file is made to " + entry("task"));
    if (!entry("data_file").isEmpty()) {
      checkData(path.resolveSibling(entry("data_file")));
    }
  }

  /** Empty if there is none. */
  String entry(String key) {
    return metadata.getOrDefault("qwen_onnx." + key, "");
  }

  JsonElement json(String key) {
    return JsonParser.parseString(entry(key));
  }

  JsonArray list(String key) {
    return entry(key).isEmpty() ? new JsonArray() : json(key).getAsJsonArray();
  }

  static List<Integer> integers(JsonArray values) {
    return values.asList().stream().map(JsonElement::getAsInt).toList();
  }

  /**
   * The new ids, with the stop id if one ended them. The listener gets all but that, as they come.
   */
  List<Integer> generate(List<Integer> prompt, int maxNewTokens, IntConsumer listener)
      throws OrtException {
    int context = json("max_positions").getAsInt();
    require(
        !prompt.isEmpty() && prompt.size() < context,
        "the prompt is empty, or leaves no room to answer");
    int vocabulary = json("vocab_size").getAsInt();
    require(
        prompt.stream().allMatch(id -> id < vocabulary),
        "a token is outside the model's vocabulary");
    List<Integer> stopIds = new ArrayList<>(integers(list("stop_ids")));
    stopIds.addAll(integers(list("turn_end_ids")));

    List<Integer> ids = new ArrayList<>(prompt);
    Map<String, OnnxTensor> past = blankPast();
    try {
      for (int fed = 0; ids.size() < Math.min((long) prompt.size() + maxNewTokens, context); ) {
        List<Integer> chunk = ids.subList(fed, Math.min(ids.size(), fed + PREFILL_CHUNK));
        fed += chunk.size();
        int best = step(chunk, fed, past);
        if (fed == ids.size()) {
          ids.add(best);
          if (stopIds.contains(best)) {
            break;
          }
          listener.accept(best);
        }
      }
    } finally {
      past.values().forEach(OnnxTensor::close);
    }
    return ids.subList(prompt.size(), ids.size());
  }

  @Override
  public void close() throws OrtException {
    session.close();
  }

  /** The likeliest id after the chunk. The past becomes the present. */
  private int step(List<Integer> chunk, int length, Map<String, OnnxTensor> past)
      throws OrtException {
    Map<String, OnnxTensor> feeds = new HashMap<>(past);
    feeds.put("input_ids", row(chunk.stream().mapToLong(id -> id)));
    feeds.put("attention_mask", row(LongStream.generate(() -> 1).limit(length)));
    feeds.put("num_logits_to_keep", OnnxTensor.createTensor(environment, 1L));
    OrtSession.Result outputs = session.run(feeds);
    past.replaceAll(
        (name, old) ->
            (OnnxTensor) outputs.get(name.replaceFirst("^\\w+", "present")).orElseThrow());
    feeds.values().forEach(OnnxTensor::close);

    try (OnnxTensor tensor = (OnnxTensor) outputs.get("logits").orElseThrow()) {
      FloatBuffer logits = tensor.getFloatBuffer();
      int best = 0;
      for (int id = 1, count = json("sampled_ids").getAsInt(); id < count; id++) {
        best = logits.get(id) > logits.get(best) ? id : best;
      }
      require(Float.isFinite(logits.get(best)), "non-finite logits");
      return best;
    }
  }

  private OnnxTensor row(LongStream values) throws OrtException {
    return OnnxTensor.createTensor(environment, new long[][] {values.toArray()});
  }

  private Map<String, OnnxTensor> blankPast() throws OrtException {
    Map<String, OnnxTensor> past = new HashMap<>();
    for (String name : session.getInputNames()) {
      String[] parts = name.split("\\.");
      if (parts.length == 3) {
        List<Integer> sizes =
            parts[0].equals("past")
                ? integers(list(parts[2] + "_shape"))
                : List.of(json("kv_heads").getAsInt(), 0, json("head_dim").getAsInt());
        long[] shape =
            LongStream.concat(LongStream.of(1), sizes.stream().mapToLong(size -> size)).toArray();
        FloatBuffer zeros =
            FloatBuffer.allocate((int) Arrays.stream(shape).reduce(1, (a, b) -> a * b));
        past.put(name, OnnxTensor.createTensor(environment, zeros, shape));
      }
    }
    return past;
  }

  /** Weights from another export load without an error. */
  private void checkData(Path path) throws IOException {
    byte[] id = entry("data_id").getBytes(StandardCharsets.US_ASCII);
    byte[] tail = new byte[id.length];
    String fault = path + " is cut short or from another export; copy both files again";
    try (RandomAccessFile file = new RandomAccessFile(path.toFile(), "r")) {
      require(file.length() == json("data_bytes").getAsLong(), fault);
      file.seek(file.length() - tail.length);
      file.readFully(tail);
    }
    require(Arrays.equals(id, tail), fault);
  }

  private static void require(boolean condition, String fault) {
    if (!condition) {
      throw new IllegalArgumentException(fault);
    }
  }
}
