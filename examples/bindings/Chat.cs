using var model = new QwenOnnx.Model(args[0]);
var messages = new[] { new { role = "user", content = args[1] } };
await foreach (var part in model.GenerateAsync(new { messages, max_new_tokens = 64 }))
{
    Console.Write(part.Content);
}
