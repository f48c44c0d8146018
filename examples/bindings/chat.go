package main

import (
	"context"
	"fmt"
	"log"
	"os"

	qwen "qwenonnx"
)

func main() {
	model, err := qwen.Open(os.Args[1], nil)
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()
	messages := []qwen.Object{{"role": "user", "content": os.Args[2]}}
	for event, err := range model.Generate(context.Background(), qwen.Object{"messages": messages, "max_new_tokens": 64}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(event.Content)
	}
}
