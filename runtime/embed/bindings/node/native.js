// qwen_onnx.h. What may take long runs on Node's thread pool.
import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import koffi from "koffi";

/** What the library refused or failed to do, in one line. */
export class QwenError extends Error {
  name = "QwenError";
}

try {
  const { async_stack_size } = koffi.config();
  koffi.config({ async_stack_size: Math.max(async_stack_size, 2 << 20), max_async_calls: 4096 });
} catch {
  // Another package has used koffi first, and its settings stand.
}

const name = { win32: "qwen_onnx.dll", darwin: "libqwen_onnx.dylib" }[process.platform] ?? "libqwen_onnx.so";
const packed = fileURLToPath(new URL(`native/${process.platform}-${process.arch}/${name}`, import.meta.url));
const library = koffi.load(existsSync(packed) ? packed : name);

const inPool = (declaration) => promisify(library.func(declaration).async);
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
    if (!result) throw new QwenError(take(error[0]));
    return result;
  };
}

export const open = checked("void *qwen_open(const char *, const char *, _Out_ void **)");
export const start = checked("void *qwen_start(void *, const char *, _Out_ void **)");
export const call = checked("void *qwen_call(void *, const char *, const char *, _Out_ void **)");
export const next = inPool("const char *qwen_next(void *)");
export const close = inPool("void qwen_close(void *)");
export const freeReply = inPool("void qwen_free_reply(void *)");
export const cancel = library.func("void qwen_cancel(void *)");
