using System.Text.Json.Nodes;

namespace QwenOnnx;

/// <summary>A piece of reasoning or of content, a tool call, or the last event, which has a finish reason.</summary>
public sealed record ReplyEvent(
    string? Reasoning,
    string? Content,
    ToolCall? ToolCall,
    string? FinishReason,
    IReadOnlyList<int>? TokenIds,
    int PromptTokens,
    int CachedTokens,
    IReadOnlyList<double?>? Logprobs,
    IReadOnlyList<IReadOnlyDictionary<int, double?>>? TopLogprobs);

/// <summary>A call of one of the request's tools.</summary>
public sealed record ToolCall(string Name, JsonNode Arguments);

/// <summary>What the library refused or failed to do, in one line.</summary>
public sealed class QwenException(string message) : Exception(message);
