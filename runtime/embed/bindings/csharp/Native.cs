using System.Runtime.InteropServices;
using Microsoft.Win32.SafeHandles;

namespace QwenOnnx;

// qwen_onnx.h. A SafeHandle is not freed while a call uses it, which is the library's one rule.
internal static partial class Native
{
    private const string Library = "qwen_onnx";

    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    internal static partial ModelHandle qwen_open(string path, string options, out nint error);

    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    internal static partial ReplyHandle qwen_start(ModelHandle model, string request, out nint error);

    [LibraryImport(Library)]
    internal static partial nint qwen_next(ReplyHandle reply);

    [LibraryImport(Library)]
    private static unsafe partial void qwen_when_ready(ReplyHandle reply, delegate* unmanaged<nint, void> ready, nint context);

    [LibraryImport(Library)]
    internal static partial void qwen_cancel(ReplyHandle reply);

    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    internal static partial nint qwen_call(ModelHandle model, string name, string request, out nint error);

    [LibraryImport(Library)]
    private static partial nint qwen_error_kind(nint error);

    [LibraryImport(Library)]
    private static partial void qwen_free_reply(nint reply);

    [LibraryImport(Library)]
    private static partial void qwen_free_string(nint text);

    [LibraryImport(Library)]
    private static partial void qwen_close(nint model);

    // The wait is on a thread of the library's, so many replies do not starve the thread pool.
    internal static unsafe Task WhenReady(ReplyHandle reply)
    {
        var ready = new TaskCompletionSource(TaskCreationOptions.RunContinuationsAsynchronously);
        qwen_when_ready(reply, &Wake, GCHandle.ToIntPtr(GCHandle.Alloc(ready)));
        return ready.Task;
    }

    [UnmanagedCallersOnly]
    private static void Wake(nint context)
    {
        var handle = GCHandle.FromIntPtr(context);
        ((TaskCompletionSource)handle.Target!).SetResult();
        handle.Free();
    }

    internal static string Take(nint text)
    {
        var copy = Marshal.PtrToStringUTF8(text)!;
        qwen_free_string(text);
        return copy;
    }

    internal static T Checked<T>(T result, nint error) =>
        error == 0 ? result : throw QwenException.Of(Marshal.PtrToStringUTF8(qwen_error_kind(error))!, Take(error));

    internal sealed class ModelHandle() : SafeHandleZeroOrMinusOneIsInvalid(true)
    {
        protected override bool ReleaseHandle()
        {
            qwen_close(handle);
            return true;
        }
    }

    internal sealed class ReplyHandle() : SafeHandleZeroOrMinusOneIsInvalid(true)
    {
        protected override bool ReleaseHandle()
        {
            qwen_free_reply(handle);
            return true;
        }
    }
}
