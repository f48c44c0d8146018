type Options = Record<string, unknown>;

export type Request = ({ prompt: string | number[] } | { messages: object[] }) & Options;

/** A piece of reasoning or of content, a tool call, progress, or the last event, which has a `finish_reason`. */
export interface ReplyEvent {
  reasoning?: string;
  content?: string;
  tool_call?: { name: string; arguments: Options };
  progress?: { read: number; total: number };
  finish_reason?: "stop" | "length";
  token_ids?: number[];
  prompt_tokens?: number;
  cached_tokens?: number;
  dropped_messages?: number;
  logprobs?: number[];
  top_logprobs?: Record<number, number>[];
}

/** What the library refused or failed to do, in one line. */
export class QwenError extends Error {
  kind: "bad_request" | "context_full" | "cancelled" | "damaged_file" | "out_of_memory" | "failed";
}

/** An export in memory. Replies and calls may overlap. */
export class Model implements AsyncDisposable {
  private constructor();
  static open(path: string, options?: Options): Promise<Model>;

  /** Runs the model as the events are read. An abort throws the signal's reason. */
  generate(request: Request, options?: { signal?: AbortSignal }): AsyncGenerator<ReplyEvent, void>;

  call(name: "info"): Promise<Options>;
  call(name: "tokenize", request: Request): Promise<{ token_ids: number[] }>;
  call(name: "detokenize", request: { token_ids: number[] }): Promise<{ text: string }>;
  call(name: "embed", request: { texts: string[] } & Options): Promise<{ embeddings: number[][] }>;
  call(name: "rerank", request: { query: string; documents: string[] } & Options): Promise<{ scores: number[] }>;

  /** Frees the weights and the cache. An open reply then ends with a `QwenError`. */
  close(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}
