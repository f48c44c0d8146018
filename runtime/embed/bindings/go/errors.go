package qwenonnx

// ErrorKind says what a program can do about an error. Test for one with errors.Is.
type ErrorKind string

// The kinds of error.
const (
	BadRequest  ErrorKind = "bad_request"
	ContextFull ErrorKind = "context_full"
	Cancelled   ErrorKind = "cancelled" // the model was closed
	DamagedFile ErrorKind = "damaged_file"
	OutOfMemory ErrorKind = "out_of_memory"
	Failed      ErrorKind = "failed"
)

func (kind ErrorKind) Error() string { return string(kind) }

// Error is what the library refused or failed to do, in one line.
type Error struct {
	Kind    ErrorKind
	Message string
}

func (e *Error) Error() string { return e.Message }
func (e *Error) Unwrap() error { return e.Kind }

// ErrClosed is returned for work that is asked of a closed model.
var ErrClosed error = &Error{Cancelled, "the model is closed"}
