// Package qwenonnx chats, embeds and reranks with a qwen-onnx export.
package qwenonnx

import (
	"context"
	"encoding/json"
	"iter"
	"reflect"
	"strings"
	"sync"
)

// Object is a JSON object: options, a request or a message.
type Object = map[string]any

// Event is a piece of reasoning or of content, a tool call, progress, or the last event, which has a FinishReason.
type Event struct {
	Reasoning       string            `json:"reasoning,omitempty"`
	Content         string            `json:"content,omitempty"`
	ToolCall        *ToolCall         `json:"tool_call,omitempty"`
	FinishReason    string            `json:"finish_reason,omitempty"`
	TokenIDs        []int             `json:"token_ids,omitempty"`
	PromptTokens    int               `json:"prompt_tokens,omitempty"`
	CachedTokens    int               `json:"cached_tokens,omitempty"`
	Logprobs        []float64         `json:"logprobs,omitempty"`
	TopLogprobs     []map[int]float64 `json:"top_logprobs,omitempty"`
	Progress        *Progress         `json:"progress,omitempty"`
	DroppedMessages int               `json:"dropped_messages,omitempty"`
}

// Progress is how many of the prompt's tokens have been read.
type Progress struct {
	Read  int `json:"read"`
	Total int `json:"total"`
}

// ToolCall is a call of one of the request's tools.
type ToolCall struct {
	Name      string          `json:"name"`
	Arguments json.RawMessage `json:"arguments"`
}

// Model is an export in memory. Goroutines may share it.
type Model struct {
	closing sync.RWMutex // a handle must not be freed while a call uses it
	handle  *byte
}

// Open loads an export. The options may be nil.
func Open(path string, options any) (*Model, error) {
	if err := load(); err != nil {
		return nil, err
	}
	handle, err := invoke(path, options, qwenOpen)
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
	reply, err := use(m, "", request, func(_, request string, message **byte) *byte {
		return qwenStart(m.handle, request, message)
	})
	if err != nil {
		return err
	}
	cancelled := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		qwenCancel(reply)
		close(cancelled)
	})
	defer func() {
		if !stop() {
			<-cancelled
		}
		qwenFreeReply(reply)
	}()
	for text := qwenNext(reply); text != ""; text = qwenNext(reply) {
		var next struct {
			Event
			Error string
			Kind  ErrorKind
		}
		if err := json.Unmarshal([]byte(text), &next); err != nil {
			return err
		}
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case next.Error != "":
			return &Error{next.Kind, next.Error}
		case !yield(next.Event, nil):
			return nil
		}
	}
	return nil
}

// Call runs info, tokenize, detokenize, embed or rerank, and unmarshals the answer into result. The request may be nil.
func (m *Model) Call(name string, request, result any) error {
	answer, err := use(m, name, request, func(name, request string, message **byte) *byte {
		return qwenCall(m.handle, name, request, message)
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
	qwenClose(m.handle)
	m.handle = nil
	return nil
}

// fallible is a function of the library that takes a name, JSON and a place for its error.
type fallible = func(name, json string, message **byte) *byte

// use is invoke on a model that stays open meanwhile.
func use(m *Model, name string, value any, function fallible) (*byte, error) {
	m.closing.RLock()
	defer m.closing.RUnlock()
	if m.handle == nil {
		return nil, ErrClosed
	}
	return invoke(name, value, function)
}

func invoke(name string, value any, function fallible) (*byte, error) {
	if strings.ContainsRune(name, 0) {
		return nil, &Error{BadRequest, "a path or a name cannot hold NUL"}
	}
	encoded, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	if losesOrder(reflect.ValueOf(value), false) {
		return nil, ErrUnordered
	}
	if string(encoded) == "null" {
		encoded = []byte("{}")
	}
	var message *byte
	if result := function(name, string(encoded), &message); result != nil {
		return result, nil
	}
	kind := ErrorKind(qwenErrorKind(message))
	return nil, &Error{kind, take(message)}
}
