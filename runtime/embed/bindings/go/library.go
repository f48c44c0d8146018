package qwenonnx

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// qwen_onnx.h.
var (
	qwenOpen       fallible
	qwenStart      func(model *byte, request string, message **byte) *byte
	qwenNext       func(reply *byte) string
	qwenCancel     func(reply *byte)
	qwenFreeReply  func(reply *byte)
	qwenCall       func(model *byte, name, request string, message **byte) *byte
	qwenErrorKind  func(message *byte) string
	qwenFreeString func(text *byte)
	qwenClose      func(model *byte)
)

// The libraries for this system, and a hash of them. A module from `make dist` sets both.
var (
	packed     fs.FS
	packedHash string
)

var load = sync.OnceValue(func() (err error) {
	defer func() {
		if missing := recover(); missing != nil {
			err = &Error{Failed, fmt.Sprint("the library is older than this module: ", missing)}
		}
	}()
	path, err := locate()
	if err != nil {
		return &Error{Failed, "cannot unpack the library: " + err.Error()}
	}
	library, err := openLibrary(path)
	if err != nil {
		return &Error{Failed, "cannot load " + path + ": " + err.Error()}
	}
	for name, function := range map[string]any{
		"open": &qwenOpen, "start": &qwenStart, "next": &qwenNext, "cancel": &qwenCancel, "free_reply": &qwenFreeReply,
		"call": &qwenCall, "error_kind": &qwenErrorKind, "free_string": &qwenFreeString, "close": &qwenClose,
	} {
		purego.RegisterLibFunc(function, library, "qwen_"+name)
	}
	return nil
})

// locate prefers a copy beside the program, and with none there or in the module leaves the search to the system.
func locate() (string, error) {
	name := map[string]string{"windows": "qwen_onnx.dll", "darwin": "libqwen_onnx.dylib"}[runtime.GOOS]
	if name == "" {
		name = "libqwen_onnx.so"
	}
	if program, err := os.Executable(); err == nil && exists(filepath.Join(filepath.Dir(program), name)) {
		return filepath.Join(filepath.Dir(program), name), nil
	}
	if packed == nil {
		return name, nil
	}
	if owner, err := user.Current(); err == nil && exists(owner.HomeDir) {
		if folder := filepath.Join(owner.HomeDir, ".cache", "qwen-onnx-library", packedHash); unpack(folder) == nil {
			return filepath.Join(folder, name), nil
		}
	}
	folder, err := os.MkdirTemp("", "qwen-onnx-library")
	if err != nil {
		return "", err
	}
	return filepath.Join(folder, name), unpack(folder)
}

// unpack makes each file appear whole or not at all, so processes may start together.
func unpack(folder string) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	return fs.WalkDir(packed, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || exists(filepath.Join(folder, entry.Name())) {
			return err
		}
		part, err := os.CreateTemp(folder, "*.part")
		if err != nil {
			return err
		}
		defer os.Remove(part.Name())
		content, readErr := fs.ReadFile(packed, name)
		_, writeErr := part.Write(content)
		if err := errors.Join(readErr, writeErr, part.Close()); err != nil {
			return err
		}
		return os.Rename(part.Name(), filepath.Join(folder, entry.Name()))
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// take copies a string of the library's, and frees it.
func take(text *byte) string {
	defer qwenFreeString(text)
	length := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(text), length)) != 0 {
		length++
	}
	return string(unsafe.Slice(text, length))
}
