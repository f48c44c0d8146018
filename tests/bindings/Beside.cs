// Beside MODEL: chats between two calls of another package's ONNX Runtime.
using System.Runtime.InteropServices;

[DllImport("onnxruntime")]
static extern nint OrtGetApiBase();

static string Version()
{
    var function = Marshal.ReadIntPtr(OrtGetApiBase(), nint.Size);
    return Marshal.PtrToStringUTF8(Marshal.GetDelegateForFunctionPointer<GetVersion>(function)())!;
}

Console.Write($"{Version()} ");
using var model = new QwenOnnx.Model(args[0]);
await foreach (var part in model.GenerateAsync(new { prompt = "What is the capital of France?", max_new_tokens = 8 }))
{
    Console.Write(part.Content);
}
Console.Write($" {Version()}");

delegate nint GetVersion();
