// Chat, embed and rerank with a qwen-onnx export. docs/reference/library.md has the options, requests and events.
//
// Strings are UTF-8 and end in NUL. The library keeps no pointer that it is given.
//
// A function that takes `error` returns NULL if it fails. Unless `error` is NULL, it then stores a message there,
// which the caller frees with qwen_free_string; on success it stores NULL.
//
// Any function may be called from any thread, and calls on one model may overlap. Replies that have begun run as one
// batch, on whichever thread is waiting for an event. One that nobody reads goes on for at most 256 tokens, and then
// makes way. The only rule is that a handle is not used during or after the call that frees it. Do not use a model in
// a process that was forked after it was opened.
#ifndef QWEN_ONNX_H
#define QWEN_ONNX_H

#ifdef __cplusplus
extern "C" {
#endif

typedef struct qwen_model qwen_model;
typedef struct qwen_reply qwen_reply;

// `options_json` is an object, or NULL for the defaults. ONNX Runtime and the kernels are looked for beside this
// library.
qwen_model* qwen_open(const char* path, const char* options_json, char** error);

// Checks the request, {"prompt": ...} or {"messages": [...]} with options, and does no work on it yet.
qwen_reply* qwen_start(qwen_model* model, const char* request_json, char** error);

// Runs the model until there is an event, which is valid until the next qwen_next or qwen_free_reply on this reply:
//   {"reasoning": text}, {"content": text}, {"tool_call": {"name": text, "arguments": object}} or, if it was asked for,
//   {"progress": {"read", "total"}}; and last
//   {"finish_reason": "stop" | "length" | "cancelled", "token_ids", "prompt_tokens", "cached_tokens"} or
//   {"error": text, "kind": text}.
// Returns NULL after the last.
const char* qwen_next(qwen_reply* reply);

// For an event loop. Returns at once, and calls ready(context) once, from any thread, when qwen_next has no more to
// wait for. The reply counts as in use until then.
void qwen_when_ready(qwen_reply* reply, void (*ready)(void* context), void* context);

// Returns at once, even during qwen_next. The reply ends as "cancelled", within one step of the model or one image.
void qwen_cancel(qwen_reply* reply);

// Read to its end or not. NULL is ignored, here and in qwen_cancel, qwen_free_string and qwen_close.
void qwen_free_reply(qwen_reply* reply);

// `request_json` may be NULL for {}. The caller frees the result with qwen_free_string.
//   "info"        {}                                     gives {"kernels", "precision", "context", "task", ...}
//   "tokenize"    a request, as for qwen_start           gives {"token_ids": [...]}
//   "detokenize"  {"token_ids": [...]}                   gives {"text": text}
//   "embed"       {"texts": [...], ...}                  gives {"embeddings": [[...], ...]}
//   "rerank"      {"query": text, "documents": [...]}    gives {"scores": [...]}
char* qwen_call(qwen_model* model, const char* name, const char* request_json, char** error);

// Of a message that was stored in `error`, and not of a copy: "bad_request", "context_full", "cancelled",
// "damaged_file", "out_of_memory" or "failed". It is freed with the message.
const char* qwen_error_kind(const char* error);

void qwen_free_string(char* string);

// Waits for a step that is running, and frees the weights and the cache. Open replies stay valid, even during
// qwen_next: each ends with an {"error"}, and must still be freed.
void qwen_close(qwen_model* model);

#ifdef __cplusplus
}
#endif

#endif
