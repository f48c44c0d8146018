// Streams the events of one reply:  chat MODEL.onnx '{"prompt": "Why is the sky blue?"}'
#include <qwen_onnx.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc != 3) return puts("usage: chat MODEL.onnx REQUEST_JSON"), 2;
  char* error;
  qwen_model* model = qwen_open(argv[1], NULL, &error);
  qwen_reply* reply = model ? qwen_start(model, argv[2], &error) : NULL;
  if (!reply) return fprintf(stderr, "%s\n", error), 1;
  for (const char* event; (event = qwen_next(reply));) puts(event);  // {"content":"The"}, and so on
  qwen_free_reply(reply);
  qwen_close(model);
}
