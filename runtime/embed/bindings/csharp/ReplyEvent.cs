using System.Text.Json.Nodes;

namespace QwenOnnx;

/// <summary>A piece of reasoning or of content, a tool call, progress, or the last event, which has a finish reason.</summary>
public sealed record ReplyEvent(
    string? Reasoning,
    string? Content,
    ToolCall? ToolCall,
    string? FinishReason,
    IReadOnlyList<int>? TokenIds,
    int PromptTokens,
    int CachedTokens,
    IReadOnlyList<double?>? Logprobs,
    IReadOnlyList<IReadOnlyDictionary<int, double?>>? TopLogprobs,
    Progress? Progress = null,
    int DroppedMessages = 0);

/// <summary>How many of the prompt's tokens have been read.</summary>
public sealed record Progress(int Read, int Total);

/// <summary>A call of one of the request's tools.</summary>
public sealed record ToolCall(string Name, JsonNode Arguments);
