using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Text.Json;
using System.Text.Json.Nodes;

namespace QwenOnnx;

/// <summary>An export in memory. Threads may share it. Options and requests are any objects that serialize to JSON.</summary>
public sealed class Model : IDisposable
{
    private static readonly JsonSerializerOptions Json = new() { PropertyNamingPolicy = JsonNamingPolicy.SnakeCaseLower };

    private readonly Native.ModelHandle handle;

    /// <summary>Loads an export, with options such as <c>new { threads = 4 }</c>.</summary>
    public Model(string path, object? options = null) =>
        handle = Native.Checked(Native.qwen_open(Whole(path), Serialize(options), out var error), error);

    /// <summary>Runs the model as the events are read. The request is such as <c>new { prompt = "Hi" }</c>.</summary>
    public async IAsyncEnumerable<ReplyEvent> GenerateAsync(
        object request, [EnumeratorCancellation] CancellationToken cancellationToken = default)
    {
        var json = Serialize(request);
        using var reply = await Task.Run(() => WhileOpen(() => Start(json)), cancellationToken).ConfigureAwait(false);
        using var cancelling = cancellationToken.Register(() => Native.qwen_cancel(reply));
        while (await NextAsync(reply).ConfigureAwait(false) is { } next)
        {
            cancellationToken.ThrowIfCancellationRequested();
            yield return next;
        }
    }

    /// <summary>Runs <c>info</c>, <c>tokenize</c>, <c>detokenize</c>, <c>embed</c> or <c>rerank</c>.</summary>
    public Task<JsonNode> CallAsync(string name, object? request = null)
    {
        var json = Serialize(request);
        return Task.Run(() => WhileOpen(() =>
        {
            var answer = Native.Checked(Native.qwen_call(handle, Whole(name), json, out var error), error);
            return JsonNode.Parse(Native.Take(answer))!;
        }));
    }

    /// <summary>Frees the weights and the cache. An open reply then ends with a <see cref="QwenException"/>.</summary>
    public void Dispose() => handle.Dispose();

    private static T WhileOpen<T>(Func<T> call)
    {
        try
        {
            return call();
        }
        catch (ObjectDisposedException)
        {
            throw new QwenException("the model is closed", ErrorKind.Cancelled);
        }
    }

    private Native.ReplyHandle Start(string request) =>
        Native.Checked(Native.qwen_start(handle, request, out var error), error);

    private static async Task<ReplyEvent?> NextAsync(Native.ReplyHandle reply)
    {
        await Native.WhenReady(reply).ConfigureAwait(false);
        if (Marshal.PtrToStringUTF8(Native.qwen_next(reply)) is not { } json)
        {
            return null;
        }
        var next = JsonNode.Parse(json)!;
        return next["error"] is { } error
            ? throw QwenException.Of((string)next["kind"]!, (string)error!)
            : next.Deserialize<ReplyEvent>(Json);
    }

    private static string Serialize(object? value) => value is null ? "{}" : JsonSerializer.Serialize(value);

    // C would read only as far as a NUL.
    private static string Whole(string text) =>
        text.Contains('\0') ? throw new QwenException("a path or a name cannot hold NUL") : text;
}
