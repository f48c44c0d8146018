// Drive MODEL REQUESTS.json: prints what test_bindings.py checks.
using System.Text.Json;
using System.Text.Json.Nodes;
using QwenOnnx;

var requests = JsonNode.Parse(File.ReadAllText(args[1]))!;
var model = new Model(args[0], new { threads = 1 });
var seen = new Dictionary<string, object>();

async Task<List<object>> Read(string name, Action? each = null, CancellationToken token = default)
{
    var events = new List<object>();
    try
    {
        await foreach (var part in model.GenerateAsync(requests[name]!, token))
        {
            events.Add(part);
            each?.Invoke();
        }
    }
    catch (OperationCanceledException)
    {
        events.Add(new { FinishReason = "cancelled" });
    }
    catch (QwenException error)
    {
        events.Add(new { Error = error.Message, Kind = $"{error.Kind}" });
    }
    return events;
}

foreach (var name in new[] { "chat", "unicode", "tool", "unknown", "overlong", "shortened" })
{
    seen[name] = await Read(name);
}
await foreach (var _ in model.GenerateAsync(requests["endless"]!))
{
    break;
}
seen["together"] = await Task.WhenAll(Enumerable.Range(0, 6).Select(_ => Read("chat")));
seen["tokenize"] = await model.CallAsync("tokenize", requests["unicode"]);
seen["info"] = await model.CallAsync("info");
using var atOnce = new CancellationTokenSource();
seen["cancelled"] = await Read("endless", atOnce.Cancel, atOnce.Token);
using var soon = new CancellationTokenSource(200);
seen["cancelled_waiting"] = await Read("silent", token: soon.Token);
var waiting = Read("silent");
seen["closed"] = await Read("endless", model.Dispose);
seen["closed_waiting"] = await waiting;
seen["after_close"] = await Read("chat");
try
{
    using var missing = new Model(args[0] + "é");
}
catch (QwenException error)
{
    seen["missing"] = error.Message;
}
model = new Model((string)requests["seeing"]!, requests["adapted"]);
seen["pictured"] = await Read("pictured");
Console.Write(JsonSerializer.Serialize(seen, new JsonSerializerOptions { PropertyNamingPolicy = JsonNamingPolicy.SnakeCaseLower }));
