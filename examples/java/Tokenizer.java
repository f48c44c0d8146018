// The export's tokenizer.json on DJL's tokenizers. A control token that a user has typed stays
// text.

import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.LongStream;

final class Tokenizer {
  private final HuggingFaceTokenizer whole;
  private final HuggingFaceTokenizer plain; // lacks the control tokens
  private final Map<String, Integer> added = new HashMap<>();
  private final Pattern control;

  Tokenizer(JsonObject saved) throws IOException {
    whole = load(saved);
    List<JsonElement> tokens = saved.getAsJsonArray("added_tokens").asList();
    tokens.forEach(
        token -> added.put(content(token), token.getAsJsonObject().get("id").getAsInt()));
    String names =
        tokens.stream()
            .filter(Tokenizer::isControl)
            .map(Tokenizer::content)
            .sorted(Comparator.comparing(String::length).reversed())
            .map(Pattern::quote)
            .collect(Collectors.joining("|"));
    control = Pattern.compile(names.isEmpty() ? "(?!)" : names);
    tokens.removeIf(Tokenizer::isControl);
    plain = load(saved);
  }

  List<Integer> encodeWithControlTokens(String text) {
    return LongStream.of(whole.encode(text).getIds()).mapToObj(id -> (int) id).toList();
  }

  List<Integer> encode(String before, String typed, String after) {
    String text = before + typed + after;
    List<Integer> ids = new ArrayList<>();
    int done = 0;
    for (Matcher match = control.matcher(text); match.find(); ) {
      if (match.end() <= before.length() || match.start() >= before.length() + typed.length()) {
        encodePlain(text.substring(done, match.start()), ids);
        ids.add(added.get(match.group()));
        done = match.end();
      }
    }
    encodePlain(text.substring(done), ids);
    return ids;
  }

  /** Without special tokens. */
  String decode(List<Integer> ids) {
    return whole.decode(ids.stream().mapToLong(id -> id).toArray(), true);
  }

  private void encodePlain(String text, List<Integer> ids) {
    Encoding encoding = plain.encode(text);
    for (int index = 0; index < encoding.getIds().length; index++) {
      // Without the control tokens, the other added ones have moved up.
      ids.add(added.getOrDefault(encoding.getTokens()[index], (int) encoding.getIds()[index]));
    }
  }

  private static HuggingFaceTokenizer load(JsonObject saved) throws IOException {
    byte[] json = saved.toString().getBytes(StandardCharsets.UTF_8);
    Map<String, String> options =
        Map.of("addSpecialTokens", "false", "truncation", "false", "padding", "false");
    return HuggingFaceTokenizer.newInstance(new ByteArrayInputStream(json), options);
  }

  private static String content(JsonElement token) {
    return token.getAsJsonObject().get("content").getAsString();
  }

  private static boolean isControl(JsonElement token) {
    return token.getAsJsonObject().get("special").getAsBoolean()
        || content(token).matches("<\\|.*|</?(think|tool_call|tool_response)>");
  }
}
