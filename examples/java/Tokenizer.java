// The byte-level BPE of Qwen, Llama 3 and SmolLM2, read from a tokenizer.json. It refuses any other kind.

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.io.ByteArrayOutputStream;
import java.nio.charset.StandardCharsets;
import java.text.Normalizer;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

final class Tokenizer {
  private static final String GPT2_WORDS =
      "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
  private static final String SYMBOLS = symbols(); // the character that stands for each byte

  private final Map<String, Integer> vocabulary = new HashMap<>();
  private final Map<String, Integer> added = new HashMap<>();
  private final Map<String, Integer> ranks = new HashMap<>();
  private final Map<Integer, String> spellings = new HashMap<>(); // in symbols
  private final Set<String> control = new HashSet<>();
  private final List<Pattern> splitters = new ArrayList<>();
  private final Pattern addedPattern;
  private final boolean composes;
  private final boolean wholeWordsFirst;

  Tokenizer(JsonObject saved) {
    JsonObject model = saved.getAsJsonObject("model");
    composes = typeOf(saved.get("normalizer")).equals("NFC");
    if (!typeOf(model).equals("BPE")
        || !typeOf(saved.get("decoder")).equals("ByteLevel")
        || !(composes || saved.get("normalizer").isJsonNull())) {
      throw new IllegalArgumentException("this example reads byte-level BPE only; see docs/embedding.md");
    }
    wholeWordsFirst = isSet(model, "ignore_merges");
    addSplitters(saved.getAsJsonObject("pre_tokenizer"));
    model.getAsJsonObject("vocab").asMap().forEach((symbols, id) -> vocabulary.put(symbols, id.getAsInt()));
    vocabulary.forEach((symbols, id) -> spellings.put(id, symbols));
    for (JsonElement merge : model.getAsJsonArray("merges")) {
      JsonArray pair = merge.isJsonArray() ? merge.getAsJsonArray() : null;
      String key = pair == null ? merge.getAsString() : pair.get(0).getAsString() + " " + pair.get(1).getAsString();
      ranks.putIfAbsent(key, ranks.size());
    }
    for (JsonElement element : saved.getAsJsonArray("added_tokens")) {
      JsonObject token = element.getAsJsonObject();
      String content = token.get("content").getAsString();
      added.put(content, token.get("id").getAsInt());
      spellings.put(added.get(content), isSet(token, "special") ? "" : inSymbols(content));
      if (isSet(token, "special") || content.matches("<\\|.*|</?(think|tool_call|tool_response)>")) {
        control.add(content);
      }
    }
    String names =
        added.keySet().stream()
            .sorted(Comparator.comparing(String::length).reversed())
            .map(Pattern::quote)
            .collect(Collectors.joining("|"));
    addedPattern = Pattern.compile(names.isEmpty() ? "(?!)" : names);
  }

  List<Integer> encodeWithControlTokens(String text) {
    return encode(text, "", "");
  }

  /** A control token that the user has typed is only text. */
  List<Integer> encode(String before, String typed, String after) {
    String text = before + typed + after;
    List<Integer> ids = new ArrayList<>();
    int done = 0;
    for (Matcher match = addedPattern.matcher(text); match.find(); ) {
      boolean isTyped = match.end() > before.length() && match.start() < before.length() + typed.length();
      if (!(isTyped && control.contains(match.group()))) {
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
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    ids.forEach(id -> spellings.getOrDefault(id, "").chars().map(SYMBOLS::indexOf).forEach(bytes::write));
    return bytes.toString(StandardCharsets.UTF_8);
  }

  private void encodePlain(String text, List<Integer> ids) {
    List<String> words = List.of(composes ? Normalizer.normalize(text, Normalizer.Form.NFC) : text);
    for (Pattern splitter : splitters) {
      words = words.stream().flatMap(word -> split(word, splitter).stream()).toList();
    }
    for (String word : words) {
      merge(inSymbols(word)).stream().filter(vocabulary::containsKey).map(vocabulary::get).forEach(ids::add);
    }
  }

  /** Joins the pair of the lowest rank until none has one. */
  private List<String> merge(String word) {
    if (wholeWordsFirst && vocabulary.containsKey(word)) {
      return List.of(word);
    }
    List<String> parts = new ArrayList<>(List.of(word.split("")));
    while (true) {
      int best = -1;
      int lowest = Integer.MAX_VALUE;
      for (int index = 0; index + 1 < parts.size(); index++) {
        int rank = ranks.getOrDefault(parts.get(index) + " " + parts.get(index + 1), Integer.MAX_VALUE);
        if (rank < lowest) {
          best = index;
          lowest = rank;
        }
      }
      if (best < 0) {
        return parts;
      }
      parts.set(best, parts.get(best) + parts.remove(best + 1));
    }
  }

  /** The matches, and what lies between them. */
  private static List<String> split(String text, Pattern pattern) {
    List<String> parts = new ArrayList<>();
    int done = 0;
    for (Matcher match = pattern.matcher(text); match.find(); done = match.end()) {
      parts.add(text.substring(done, match.start()));
      parts.add(match.group());
    }
    parts.add(text.substring(done));
    parts.removeIf(String::isEmpty);
    return parts;
  }

  private void addSplitters(JsonObject step) {
    String type = typeOf(step);
    if (type.equals("Sequence")) {
      step.getAsJsonArray("pretokenizers").forEach(inner -> addSplitters(inner.getAsJsonObject()));
    } else if (type.equals("Digits")) {
      addSplitter(isSet(step, "individual_digits") ? "\\p{N}" : "\\p{N}+");
    } else if (type.equals("Split")
        && step.get("behavior").getAsString().equals("Isolated")
        && step.getAsJsonObject("pattern").has("Regex")) {
      addSplitter(step.getAsJsonObject("pattern").get("Regex").getAsString());
    } else if (!type.equals("ByteLevel") || isSet(step, "add_prefix_space")) {
      throw new IllegalArgumentException("this example lacks the tokenizer's " + type + " step; see docs/embedding.md");
    } else if (isSet(step, "use_regex")) {
      addSplitter(GPT2_WORDS);
    }
  }

  private void addSplitter(String regex) {
    splitters.add(Pattern.compile(regex, Pattern.UNICODE_CHARACTER_CLASS));
  }

  private static String inSymbols(String text) {
    StringBuilder symbols = new StringBuilder();
    for (byte value : text.getBytes(StandardCharsets.UTF_8)) {
      symbols.append(SYMBOLS.charAt(value & 0xFF));
    }
    return symbols.toString();
  }

  /** A byte that prints stands for itself. The others take the characters from 256 on. */
  private static String symbols() {
    StringBuilder symbols = new StringBuilder();
    for (int value = 0, spare = 256; value < 256; value++) {
      boolean prints = (value > ' ' && value < 127) || (value > 160 && value != 173);
      symbols.append((char) (prints ? value : spare++));
    }
    return symbols.toString();
  }

  private static String typeOf(JsonElement part) {
    return part != null && part.isJsonObject() ? part.getAsJsonObject().get("type").getAsString() : "";
  }

  private static boolean isSet(JsonObject part, String flag) {
    return part.has(flag) && part.get(flag).getAsBoolean();
  }
}
