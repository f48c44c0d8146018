package qwenonnx;

import java.util.List;
import java.util.Map;

/**
 * A piece of reasoning or of content, a tool call, progress, or the last event, which has a finish
 * reason. Text that an event lacks is empty, and the rest is null or 0.
 */
public record Event(
    String reasoning,
    String content,
    ToolCall toolCall,
    String finishReason,
    List<Integer> tokenIds,
    int promptTokens,
    int cachedTokens,
    List<Double> logprobs,
    List<Map<Integer, Double>> topLogprobs,
    Progress progress,
    int droppedMessages) {

  public Event {
    reasoning = reasoning == null ? "" : reasoning;
    content = content == null ? "" : content;
    finishReason = finishReason == null ? "" : finishReason;
  }

  /** How many of the prompt's tokens have been read. */
  public record Progress(int read, int total) {}

  /** A call of one of the request's tools. */
  public record ToolCall(String name, Map<String, Object> arguments) {}
}
