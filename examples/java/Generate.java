// Text in, text out, greedily, with the tokenizer and the prompt format that the export holds.
//   java Generate MODEL.onnx "PROMPT" [MAX_NEW_TOKENS]
//   java Generate MODEL.onnx --check

import ai.onnxruntime.OrtException;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

public final class Generate {
  private static final PrintStream OUT = new PrintStream(System.out, true, StandardCharsets.UTF_8);

  private final Model model;
  private final Tokenizer tokenizer;
  private String shown = "";

  private Generate(Model model) throws IOException {
    this.model = model;
    if (model.entry("tokenizer").isEmpty()) {
      throw new IllegalArgumentException("this export has no tokenizer");
    }
    tokenizer = new Tokenizer(model.json("tokenizer").getAsJsonObject());
  }

  public static void main(String[] arguments) {
    if (arguments.length < 2) {
      System.err.println("usage: java Generate MODEL.onnx (PROMPT [MAX_NEW_TOKENS] | --check)");
      System.exit(2);
    }
    Offline.ensure();
    try (Model model = new Model(Path.of(arguments[0]))) {
      Generate host = new Generate(model);
      boolean checking = arguments[1].equals("--check");
      int vectors = host.check(checking);
      if (!checking) {
        host.answer(arguments[1], arguments.length > 2 ? Integer.parseInt(arguments[2]) : 256);
      } else if (vectors == 0) {
        throw new IllegalArgumentException("this export has no test vectors");
      } else {
        OUT.println(vectors + " test vectors agree");
      }
    } catch (IOException | OrtException | IllegalArgumentException | IllegalStateException error) {
      System.err.println("error: " + error.getMessage());
      System.exit(1);
    }
  }

  /**
   * Checks the text side, which is quick, and perhaps the model. Returns how many vectors there
   * are.
   */
  private int check(boolean runModel) throws OrtException {
    int count = 0;
    for (JsonElement element : model.list("test_vectors")) {
      JsonObject vector = element.getAsJsonObject();
      List<Integer> ids = Model.integers(vector.getAsJsonArray("ids"));
      expect("tokenizer", ids, tokenizer.encodeWithControlTokens(vector.get("text").getAsString()));
      if (vector.getAsJsonArray("messages").size() == 1) {
        JsonObject message = vector.getAsJsonArray("messages").get(0).getAsJsonObject();
        expect("prompt format", ids, encode(message.get("content").getAsString()));
      }
      List<Integer> greedy = Model.integers(vector.getAsJsonArray("greedy"));
      if (runModel) {
        expect("model", greedy, model.generate(ids, greedy.size(), unused -> {}));
      }
      count++;
    }
    return count;
  }

  private static void expect(String part, List<Integer> expected, List<Integer> found) {
    if (!found.equals(expected)) {
      throw new IllegalStateException(
          "the " + part + " fails a test vector: " + found + ", not " + expected);
    }
  }

  private List<Integer> encode(String prompt) {
    if (model.entry("chat_template").isEmpty()) {
      List<Integer> ids = new ArrayList<>(Model.integers(model.list("bos_ids")));
      ids.addAll(tokenizer.encodeWithControlTokens(prompt));
      return ids;
    }
    if (model.list("user_turn").size() != 2) {
      throw new IllegalArgumentException(
          "this export has no user_turn; export it again, or render its chat_template");
    }
    String before = model.list("user_turn").get(0).getAsString();
    return tokenizer.encode(before, prompt, model.list("user_turn").get(1).getAsString());
  }

  private void answer(String prompt, int maxNewTokens) throws OrtException {
    List<Integer> spoken = new ArrayList<>();
    List<Integer> ids =
        model.generate(
            encode(prompt),
            maxNewTokens,
            id -> {
              spoken.add(id);
              show(
                  tokenizer
                      .decode(spoken)
                      .replaceFirst("\uFFFD+\\z", "")); // a character can span tokens
            });
    show(tokenizer.decode(spoken));
    OUT.println();
    System.err.println(ids);
  }

  private void show(String text) {
    OUT.print(text.substring(shown.length()));
    shown = text;
  }
}
