// Package qwenonnx chats, embeds and reranks with a qwen-onnx export.
package qwenonnx

// #cgo pkg-config: qwen_onnx
// #include <qwen_onnx.h>
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"iter"
	"reflect"
	"strings"
	"sync"
	"unsafe"
)

// ErrClosed is returned for work that is asked of a closed model.
var ErrClosed = errors.New("the model is closed")

// Object is a JSON object: options, a request or a message.
type Object = map[string]any

// Event is a piece of reasoning or of content, a tool call, or the last event, which has a FinishReason.
type Event struct {
	Reasoning    string            `json:"reasoning,omitempty"`
	Content      string            `json:"content,omitempty"`
	ToolCall     *ToolCall         `json:"tool_call,omitempty"`
	FinishReason string            `json:"finish_reason,omitempty"`
	TokenIDs     []int             `json:"token_ids,omitempty"`
	PromptTokens int               `json:"prompt_tokens,omitempty"`
	CachedTokens int               `json:"cached_tokens,omitempty"`
	Logprobs     []float64         `json:"logprobs,omitempty"`
	TopLogprobs  []map[int]float64 `json:"top_logprobs,omitempty"`
}

// ToolCall is a call of one of the request's tools.
type ToolCall struct {
	Name      string          `json:"name"`
	Arguments json.RawMessage `json:"arguments"`
}

// Model is an export in memory. Goroutines may share it.
type Model struct {
	closing sync.RWMutex // a handle must not be freed while a call uses it
	handle  *C.qwen_model
}

// Open loads an export. The options may be nil.
func Open(path string, options any) (*Model, error) {
	handle, err := invoke(path, options, func(path, options *C.char, message **C.char) *C.qwen_model {
		return C.qwen_open(path, options, message)
	})
	if err != nil {
		return nil, err
	}
	return &Model{handle: handle}, nil
}

// Generate runs the model as the events are read. An error, which may be the context's, is the last item.
func (m *Model) Generate(ctx context.Context, request any) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		if err := m.generate(ctx, request, yield); err != nil {
			yield(Event{}, err)
		}
	}
}

func (m *Model) generate(ctx context.Context, request any, yield func(Event, error) bool) error {
	reply, err := use(m, "", request, func(_, request *C.char, message **C.char) *C.qwen_reply {
		return C.qwen_start(m.handle, request, message)
	})
	if err != nil {
		return err
	}
	cancelled := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		C.qwen_cancel(reply)
		close(cancelled)
	})
	defer func() {
		if !stop() {
			<-cancelled
		}
		C.qwen_free_reply(reply)
	}()
	for text := C.qwen_next(reply); text != nil; text = C.qwen_next(reply) {
		var next struct {
			Event
			Error string
		}
		if err := json.Unmarshal([]byte(C.GoString(text)), &next); err != nil {
			return err
		}
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case next.Error != "":
			return errors.New(next.Error)
		case !yield(next.Event, nil):
			return nil
		}
	}
	return nil
}

// Call runs info, tokenize, embed or rerank, and unmarshals the answer into result. The request may be nil.
func (m *Model) Call(name string, request, result any) error {
	answer, err := use(m, name, request, func(name, request *C.char, message **C.char) *C.char {
		return C.qwen_call(m.handle, name, request, message)
	})
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(take(answer)), result)
}

// Close frees the weights and the cache. An open reply then ends with an error. Close itself never fails.
func (m *Model) Close() error {
	m.closing.Lock()
	defer m.closing.Unlock()
	C.qwen_close(m.handle)
	m.handle = nil
	return nil
}

// use is invoke on a model that stays open meanwhile.
func use[T any](m *Model, name string, value any, function func(_, _ *C.char, _ **C.char) T) (result T, err error) {
	m.closing.RLock()
	defer m.closing.RUnlock()
	if m.handle == nil {
		return result, ErrClosed
	}
	return invoke(name, value, function)
}

// invoke calls a function that takes a name, JSON and a place for its error.
func invoke[T any](name string, value any, function func(_, _ *C.char, _ **C.char) T) (result T, err error) {
	if strings.ContainsRune(name, 0) {
		return result, errors.New("a path or a name cannot hold NUL")
	}
	encoded, err := json.Marshal(value)
	if err != nil {
		return result, err
	}
	if losesOrder(reflect.ValueOf(value), false) {
		return result, ErrUnordered
	}
	if string(encoded) == "null" {
		encoded = []byte("{}")
	}
	var message *C.char
	result = function(terminated([]byte(name)), terminated(encoded), &message)
	if message != nil {
		err = errors.New(take(message))
	}
	return result, err
}

// terminated may lend Go's memory, since the library keeps no pointer.
func terminated(text []byte) *C.char {
	return (*C.char)(unsafe.Pointer(unsafe.SliceData(append(text, 0))))
}

func take(text *C.char) string {
	defer C.qwen_free_string(text)
	return C.GoString(text)
}
