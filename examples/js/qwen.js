// Greedy generation from an export, for Node and the browser alike. The cache grows: each present is the next past.
// By path, since a worker has no import map.
import { Template } from "./node_modules/@huggingface/jinja/dist/index.js";
import { ChunkSizer } from "./chunks.js";
import { makeTokenizer } from "./tokenizer.js";

const NOT_WHOLE = "the .onnx file is cut short, or is not an ONNX file; copy or export it again";
const utf8 = new TextDecoder();

/** The length-delimited fields of a protobuf message, as [number, bytes]. */
function* fields(bytes) {
  let at = 0;
  const varint = () => {
    for (let value = 0, scale = 1; at < bytes.length; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (bytes[at++] < 128) return value;
    }
    throw new Error(NOT_WHOLE);
  };
  while (at < bytes.length) {
    const [tag, size] = [varint(), varint()];
    if (tag % 8 === 2 && at + size <= bytes.length) yield [tag >> 3, bytes.subarray(at, (at += size))];
    else if (tag % 8 !== 0 || tag === 0) throw new Error(NOT_WHOLE);
  }
}

/** The part of the file that holds the graph. */
export const graphIn = (onnxBytes) => [...fields(onnxBytes)].find(([number]) => number === 7)?.[1];

/** The export's metadata, as strings. ONNX Runtime's JavaScript API does not expose it. */
export function readMetadata(onnxBytes) {
  const metadata = {};
  for (const [number, entry] of fields(onnxBytes)) {
    if (number !== 14) continue;
    const { 1: key, 2: value } = Object.fromEntries(fields(entry));
    metadata[utf8.decode(key).replace("qwen_onnx.", "")] = utf8.decode(value);
  }
  if (!metadata.format_version)
    throw new Error("the .onnx file is cut short, or export-onnx did not write it; export it again");
  if (Number(metadata.format_version) > 2) throw new Error("the .onnx file is of a newer format; update this example");
  if (metadata.cache_type !== "float32")
    throw new Error("this host runs CPU exports only; export it with --device cpu");
  if ((metadata.task ?? "generate") !== "generate")
    throw new Error(`this file is made to ${metadata.task}, and this host generates text`);
  if (!metadata.tokenizer)
    throw new Error("this export has no tokenizer; export it with tokenizer.json beside the weights");
  return metadata;
}

/** `data` is the data file, or its end, as a Blob. It ends with the id that the graph expects. */
export async function checkData(metadata, size, data, name = metadata.data_file) {
  const remedy = "copy both files of one export again";
  if (size !== Number(metadata.data_bytes)) {
    const fault = `has ${size} bytes and not ${metadata.data_bytes}, so it is cut short or from another export`;
    throw new Error(`${name} ${fault}; ${remedy}`);
  }
  const id = await data.slice(-metadata.data_id.length).text();
  if (id !== metadata.data_id) throw new Error(`${name} is from another export; ${remedy}`);
}

export class Qwen {
  constructor(ort, session, metadata) {
    Object.assign(this, { ort, session, metadata });
    const saved = JSON.parse(metadata.tokenizer);
    this.tokenizer = makeTokenizer(saved);
    const isControl = ({ special, content }) =>
      special || content.startsWith("<|") || (content[0] === "<" && metadata.chat_template.includes(content));
    this.control = saved.added_tokens.filter(isControl).map((token) => token.content);
    this.stopIds = [...this.entry("stop_ids"), ...JSON.parse(metadata.turn_end_ids ?? "[]")];
  }

  entry(key) {
    return JSON.parse(this.metadata[key]);
  }

  render(messages) {
    return new Template(this.metadata.chat_template).render({
      ...this.entry("special_tokens"),
      messages,
      add_generation_prompt: true,
    });
  }

  /** Checks the text side, which is quick, and perhaps the model. Returns how many test vectors there are. */
  async check(runModel) {
    const expect = (part, expected, found) => {
      if (String(found) !== String(expected))
        throw new Error(`the ${part} fails a test vector: ${found}, not ${expected}`);
    };
    const vectors = JSON.parse(this.metadata.test_vectors ?? "[]");
    for (const { messages, text, ids, greedy } of vectors) {
      expect("template", text, this.render(messages));
      expect("tokenizer", ids, this.tokenizer.encode(text, { add_special_tokens: false }).ids);
      if (!runModel) continue;
      const found = [];
      for await (const id of this.tokens(ids, greedy.length)) if (id !== undefined) found.push(id);
      expect("model", greedy, found);
    }
    return vectors.length;
  }

  encode(prompt) {
    const ids = (text, tokenizer = this.tokenizer) => tokenizer.encode(text, { add_special_tokens: false }).ids;
    if (!this.metadata.chat_template) return [...this.entry("bos_ids"), ...ids(prompt)];
    const render = (content) => this.render([{ role: "user", content }]);
    if (!this.control.some((token) => prompt.includes(token))) return ids(render(prompt));
    // A control token that the user typed is only text. It runs on into the template's, up to a real one on each side.
    const [before, after] = render("\uE000").split("\uE000");
    const inside = (text) => this.control.filter((token) => text.includes(token));
    const start = Math.max(0, ...inside(before).map((token) => before.lastIndexOf(token) + token.length));
    const end = Math.min(after.length, ...inside(after).map((token) => after.indexOf(token)));
    this.plain ??= this.plainTokenizer();
    const turn = before.slice(start) + prompt + after.slice(0, end);
    return [...ids(before.slice(0, start)), ...ids(turn, this.plain), ...ids(after.slice(end))];
  }

  plainTokenizer() {
    const saved = this.entry("tokenizer");
    const added_tokens = saved.added_tokens.filter((token) => !this.control.includes(token.content));
    return makeTokenizer({ ...saved, added_tokens });
  }

  /** Yields each new id, and nothing after each chunk of the prompt, whose share `onRead` gets. Returns why it ended. */
  async *tokens(promptIds, maxNewTokens, onRead) {
    const { Tensor } = this.ort;
    const int64 = (values, shape) => new Tensor("int64", BigInt64Array.from(values, BigInt), shape);
    const [ids, context] = [[...promptIds], this.entry("max_positions")];
    if (!ids.length) throw new Error("the prompt is empty");
    if (ids.length >= context)
      throw new Error(`the prompt has ${ids.length} tokens and the context ${context}; shorten it`);
    if (ids.some((id) => id >= this.entry("vocab_size"))) throw new Error("a token is outside the model's vocabulary");
    const [feeds, chunks] = [{}, new ChunkSizer()]; // an earlier prompt may have left a size that it never tried
    const pastNames = this.session.inputNames.filter((name) => name.startsWith("past"));
    for (const name of pastNames) {
      const [prefix, , kind] = name.split(".");
      const shape =
        prefix === "past" ? this.entry(`${kind}_shape`) : [this.entry("kv_heads"), 0, this.entry("head_dim")];
      feeds[name] = new Tensor("float32", new Float32Array(shape.reduce((a, b) => a * b)), [1, ...shape]);
    }

    for (let fed = 0; ids.length < Math.min(promptIds.length + maxNewTokens, context);) {
      const [chunk, started] = [ids.slice(fed, fed + chunks.size), performance.now()];
      fed += chunk.length;
      feeds.num_logits_to_keep = int64([1], []);
      feeds.input_ids = int64(chunk, [1, chunk.length]);
      feeds.attention_mask = int64(Array(fed).fill(1), [1, fed]);
      const outputs = await this.session.run(feeds);
      for (const name of pastNames) feeds[name] = outputs[name.replace(/^\w+/, "present")];
      if (chunk.length === chunks.size) chunks.observe(performance.now() - started);
      if (fed < ids.length) {
        onRead?.(fed / ids.length);
        yield;
        continue;
      }

      const logits = outputs.logits.data.subarray(0, this.entry("sampled_ids"));
      const best = logits.reduce((leader, logit, id) => (logit > logits[leader] ? id : leader), 0);
      if (!Number.isFinite(logits[best])) throw new Error("non-finite logits");
      ids.push(best);
      yield best;
      if (this.stopIds.includes(best)) return "stop";
    }
    return ids.length < promptIds.length + maxNewTokens ? "context" : "length";
  }

  /** Yields { id, text } at each step, and last { text, ending }. Text waits until its last character is whole. */
  async *stream(prompt, maxNewTokens = 256, onRead) {
    const [ids, options] = [[], { skip_special_tokens: true, clean_up_tokenization_spaces: false }];
    const steps = this.tokens(this.encode(prompt), maxNewTokens, onRead);
    let [whole, shown, step] = ["", 0];
    while (!(step = await steps.next()).done) {
      if (step.value !== undefined && !this.stopIds.includes(step.value)) {
        ids.push(step.value);
        whole = this.tokenizer.decode(ids, options);
      }
      const text = whole.replace(/\uFFFD+$/, "").slice(shown);
      shown += text.length;
      yield { id: step.value, text };
    }
    // An answer that was cut off may end inside a character.
    yield { text: step.value === "stop" ? whole.slice(shown) : "", ending: step.value };
  }
}
