import * as native from "./native.js";
import { QwenError } from "./native.js";

export { QwenError };

export class Model {
  #handle;
  #calls = new Set(); // the handle must not be freed while one uses it
  #closing;

  static async open(path, options = {}) {
    const model = new Model();
    model.#handle = await native.open(path, JSON.stringify(options));
    return model;
  }

  async *generate(request, { signal } = {}) {
    const reply = await this.#use(native.start, JSON.stringify(request));
    const cancel = () => native.cancel(reply);
    signal?.addEventListener("abort", cancel);
    try {
      signal?.throwIfAborted();
      for (let text; (text = await native.next(reply));) {
        signal?.throwIfAborted();
        const event = JSON.parse(text);
        if ("error" in event) throw new QwenError(event.error, event.kind);
        yield event;
      }
    } finally {
      signal?.removeEventListener("abort", cancel);
      await native.freeReply(reply);
    }
  }

  async call(name, request = {}) {
    return JSON.parse(native.take(await this.#use(native.call, name, JSON.stringify(request))));
  }

  close() {
    return (this.#closing ??= Promise.allSettled(this.#calls).then(() => native.close(this.#handle)));
  }

  [Symbol.asyncDispose]() {
    return this.close();
  }

  async #use(run, ...values) {
    if (this.#closing) throw new QwenError("the model is closed", "cancelled");
    const running = run(this.#handle, ...values);
    this.#calls.add(running);
    try {
      return await running;
    } finally {
      this.#calls.delete(running);
    }
  }
}
