// qwen_onnx.h. Node's thread pool has four threads, which files and DNS need too, so no long wait is spent there.
import { createRequire } from "node:module";
import { promisify } from "node:util";
import { isMainThread } from "node:worker_threads";
import koffi from "koffi";

/** What the library refused or failed to do, in one line. */
export class QwenError extends Error {
  name = "QwenError";

  constructor(message, kind = "bad_request") {
    super(message);
    this.kind = kind;
  }
}

try {
  const { async_stack_size } = koffi.config();
  koffi.config({ async_stack_size: Math.max(async_stack_size, 2 << 20), max_async_calls: 4096 });
} catch {
  // Another package has used koffi first, and its settings stand.
}

function locate() {
  const name = { win32: "qwen_onnx.dll", darwin: "libqwen_onnx.dylib" }[process.platform] ?? "libqwen_onnx.so";
  const own = `qwen-onnx-${process.platform}-${process.arch}`;
  try {
    return createRequire(import.meta.url).resolve(`${own}/${name}`);
  } catch (cause) {
    throw Object.assign(new QwenError(`the package ${own} is not installed, or there is none`, "failed"), { cause });
  }
}

const library = koffi.load(locate());
const inPool = (declaration) => promisify(library.func(declaration).async);
const errorKind = library.func("const char *qwen_error_kind(void *)");
const freeString = library.func("void qwen_free_string(void *)");

export function take(pointer) {
  const text = koffi.decode(pointer, "char", -1);
  freeString(pointer);
  return text;
}

function checked(declaration) {
  const run = inPool(declaration);
  return async (...values) => {
    if (values.some((value) => typeof value === "string" && value.includes("\0"))) {
      throw new QwenError("a path or a name cannot hold NUL");
    }
    const error = [null];
    const result = await run(...values, error);
    if (result) return result;
    const kind = errorKind(error[0]);
    throw new QwenError(take(error[0]), kind);
  };
}

export const open = checked("void *qwen_open(const char *, const char *, _Out_ void **)");
export const start = checked("void *qwen_start(void *, const char *, _Out_ void **)");
export const close = inPool("void qwen_close(void *)");
export const freeReply = inPool("void qwen_free_reply(void *)");
export const cancel = library.func("void qwen_cancel(void *)");

const callNow = checked("void *qwen_call(void *, const char *, const char *, _Out_ void **)");
let lastLongCall = Promise.resolve();

/** Those that run the model go one at a time. */
export function call(model, name, request) {
  if (name !== "embed" && name !== "rerank") return callNow(model, name, request);
  const answer = lastLongCall.then(() => callNow(model, name, request));
  lastLongCall = answer.catch(() => {});
  return answer;
}

const Ready = koffi.pointer(koffi.proto("void", ["size_t"]));
const whenReady = library.func("qwen_when_ready", "void", ["void *", Ready, "size_t"]);
const nextNow = library.func("const char *qwen_next(void *)");
const waiting = new Map();
const wake = koffi.register((ticket) => waiting.get(ticket)(), Ready);
let tickets = 0;

// A worker may be terminated while it waits, and a callback into it would then crash the process.
export const next = isMainThread ? nextWhenReady : promisify(nextNow.async);

async function nextWhenReady(reply) {
  const ticket = ++tickets;
  const alive = setInterval(() => {}, 2 ** 30); // Node does not know that a callback is to come
  await new Promise((resolve) => {
    waiting.set(ticket, resolve);
    whenReady(reply, wake, ticket);
  });
  waiting.delete(ticket);
  clearInterval(alive);
  return nextNow(reply);
}
