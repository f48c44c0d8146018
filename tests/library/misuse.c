// What a careless or busy host does to the library. It is built with the address sanitizer, which also finds leaks.
#include <assert.h>
#include <pthread.h>
#include <qwen_onnx.h>
#include <stdio.h>
#include <string.h>

static const char* const kShort = "{\"prompt\": \"hi\", \"max_new_tokens\": 8, \"temperature\": 1}";
static const char* const kEndless = "{\"prompt\": \"hi\", \"max_new_tokens\": 1000000, \"ignore_eos\": true}";
static char* error;

static void Refused(const void* result, const char* words) {
  if (result || !strstr(error, words)) fprintf(stderr, "wanted \"%s\", and got \"%s\"\n", words, error);
  assert(!result && strstr(error, words));
  qwen_free_string(error);
}

static int EndsWith(qwen_reply* reply, const char* words) {
  int found = 0;
  for (const char* event; (event = qwen_next(reply));) found = strstr(event, words) != NULL;
  assert(!qwen_next(reply));
  return found;
}

static void* Chat(void* model) {
  for (int turn = 0; turn < 10; ++turn) {
    qwen_reply* reply = qwen_start(model, turn % 5 ? kShort : "{\"prompt\": \"hi\", \"regex\": \"a|b\"}", NULL);
    assert(turn % 2 ? qwen_next(reply) != NULL : EndsWith(reply, "finish_reason"));
    qwen_free_reply(reply);
  }
  return NULL;
}

static void* Read(void* reply) { return EndsWith(reply, "cancelled") ? reply : NULL; }
static void* ReadUntilClosed(void* reply) { return EndsWith(reply, "closed") ? reply : NULL; }

static void Interrupt(qwen_model* model, int closing) {
  qwen_reply* reply = qwen_start(model, kEndless, NULL);
  pthread_t reader;
  void* ended_rightly;
  assert(qwen_next(reply));
  pthread_create(&reader, NULL, closing ? ReadUntilClosed : Read, reply);
  closing ? qwen_close(model) : qwen_cancel(reply);
  pthread_join(reader, &ended_rightly);
  assert(ended_rightly);
  qwen_free_reply(reply);
}

int main(int argc, char** argv) {
  assert(argc == 3);
  Refused(qwen_open(NULL, NULL, &error), "the path is a null pointer");
  Refused(qwen_open("\xff", NULL, &error), "not valid UTF-8");
  Refused(qwen_open(argv[1], "{", &error), "not valid JSON");
  Refused(qwen_open(argv[1], "[]", &error), "must be a JSON object");
  assert(!qwen_open("", NULL, NULL));
  qwen_model* model = qwen_open(argv[1], argv[2], &error);
  assert(model && !error);
  Refused(qwen_start(NULL, kShort, &error), "the model is a null pointer");
  Refused(qwen_start(model, NULL, &error), "the request is a null pointer");
  Refused(qwen_start(model, "{\"prompt\": \"\xc3\"}", &error), "not valid UTF-8");
  Refused(qwen_start(model, "{\"prompt\": \"\\ud80\"}", &error), "not valid JSON");
  Refused(qwen_start(model, "{\"prompt\": \"a\", \"x\\u0000y\": 1}", &error), "unknown option x\\0y");
  Refused(qwen_call(model, NULL, NULL, &error), "the name is a null pointer");
  Refused(qwen_call(model, "dance", NULL, &error), "there is no call");
  qwen_free_string(qwen_call(model, "info", NULL, &error));
  assert(!qwen_next(NULL));
  qwen_cancel(NULL), qwen_free_reply(NULL), qwen_free_string(NULL), qwen_close(NULL);

  pthread_t threads[4];
  for (int index = 0; index < 4; ++index) pthread_create(&threads[index], NULL, Chat, model);
  for (int index = 0; index < 4; ++index) pthread_join(threads[index], NULL);
  Interrupt(model, 0);
  qwen_reply* unread = qwen_start(model, kShort, NULL);
  Interrupt(model, 1);
  assert(EndsWith(unread, "closed"));
  qwen_free_reply(unread);
  return 0;
}
