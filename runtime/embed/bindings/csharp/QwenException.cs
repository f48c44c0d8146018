namespace QwenOnnx;

/// <summary>What a program can do about an error.</summary>
public enum ErrorKind
{
    /// <summary>Any other cause, such as a GPU that does not start.</summary>
    Failed,

    /// <summary>An option, a message or an image cannot be used.</summary>
    BadRequest,

    /// <summary>A shorter prompt would do.</summary>
    ContextFull,

    /// <summary>The model was closed.</summary>
    Cancelled,

    /// <summary>The export or an adapter must be copied again.</summary>
    DamagedFile,

    /// <summary>A smaller context or cache may do.</summary>
    OutOfMemory,
}

/// <summary>What the library refused or failed to do, in one line.</summary>
public sealed class QwenException(string message, ErrorKind kind = ErrorKind.BadRequest) : Exception(message)
{
    /// <summary>What a program can do about it.</summary>
    public ErrorKind Kind { get; } = kind;

    internal static QwenException Of(string kind, string message) =>
        new(message, Enum.TryParse<ErrorKind>(kind.Replace("_", ""), true, out var known) ? known : ErrorKind.Failed);
}
