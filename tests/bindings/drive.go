// drive MODEL REQUESTS.json: prints what test_bindings.py checks.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"time"

	qwen "qwenonnx"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	var requests map[string]json.RawMessage
	text, err := os.ReadFile(os.Args[2])
	check(err)
	check(json.Unmarshal(text, &requests))
	model, err := qwen.Open(os.Args[1], qwen.Object{"threads": 1})
	check(err)

	read := func(ctx context.Context, name string, each func()) (events []any) {
		for event, err := range model.Generate(ctx, requests[name]) {
			switch {
			case err == nil:
				events = append(events, event)
				each()
			case errors.Is(err, ctx.Err()):
				events = append(events, qwen.Event{FinishReason: "cancelled"})
			default:
				var kind qwen.ErrorKind
				errors.As(err, &kind)
				events = append(events, qwen.Object{"error": err.Error(), "kind": kind})
			}
		}
		return events
	}
	always, nothing, seen, done := context.Background(), func() {}, qwen.Object{}, make(chan []any)

	for _, name := range []string{"chat", "unicode", "tool", "unknown", "overlong", "shortened"} {
		seen[name] = read(always, name, nothing)
	}
	for range model.Generate(always, requests["endless"]) {
		break
	}
	for range 6 {
		go func() { done <- read(always, "chat", nothing) }()
	}
	seen["together"] = []any{<-done, <-done, <-done, <-done, <-done, <-done}
	fields := qwen.Object{"reasons": qwen.Object{"const": 1}, "answer": qwen.Object{"const": 2}}
	for _, err := range model.Generate(always, qwen.Object{"prompt": "Hi", "json_schema": qwen.Object{"properties": fields}}) {
		seen["unordered"] = err.Error()
	}
	seen["ordered"] = read(always, "ordered", nothing)
	var tokens, info any
	check(model.Call("tokenize", requests["unicode"], &tokens))
	check(model.Call("info", nil, &info))
	seen["tokenize"], seen["info"] = tokens, info
	atOnce, cancel := context.WithCancel(always)
	seen["cancelled"] = read(atOnce, "endless", cancel)
	soon, release := context.WithTimeout(always, 200*time.Millisecond)
	defer release()
	seen["cancelled_waiting"] = read(soon, "silent", nothing)
	go func() { done <- read(always, "silent", nothing) }()
	seen["closed"] = read(always, "endless", func() { check(model.Close()) })
	seen["closed_waiting"] = <-done
	seen["after_close"] = read(always, "chat", nothing)
	_, err = qwen.Open(os.Args[1]+"é", nil)
	seen["missing"] = err.Error()
	var seeing string
	check(json.Unmarshal(requests["seeing"], &seeing))
	model, err = qwen.Open(seeing, requests["adapted"])
	check(err)
	seen["pictured"] = read(always, "pictured", nothing)
	check(json.NewEncoder(os.Stdout).Encode(seen))
}
