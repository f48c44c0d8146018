// Greedy generation from an export, for Node and the browser alike. The cache grows: each present is the next past.
import { Template } from "@huggingface/jinja";
import { Tokenizer } from "@huggingface/tokenizers";

const PREFILL_CHUNK = 256;
const utf8 = new TextDecoder();

/** The length-delimited fields of a protobuf message, as [number, bytes]. */
function* fields(bytes) {
  let at = 0;
  const varint = () => {
    for (let value = 0, scale = 1; at < bytes.length; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (bytes[at++] < 128) return value;
    }
    throw new Error("not an ONNX file, or cut short");
  };
  while (at < bytes.length) {
    const [tag, size] = [varint(), varint()];
    if (tag % 8 === 2) yield [tag >> 3, bytes.subarray(at, (at += size))];
  }
}

/** The export's metadata, as strings. ONNX Runtime's JavaScript API does not expose it. */
export function readMetadata(onnxBytes) {
  const metadata = {};
  for (const [number, entry] of fields(onnxBytes)) {
    if (number !== 14) continue;
    const { 1: key, 2: value } = Object.fromEntries(fields(entry));
    metadata[utf8.decode(key).replace("qwen_onnx.", "")] = utf8.decode(value);
  }
  if (metadata.format_version !== "1") throw new Error("not written by export-onnx, or of a newer format");
  if (metadata.cache_type !== "float32") throw new Error("this host runs CPU exports only");
  if (!metadata.tokenizer) throw new Error("this export has no tokenizer");
  return metadata;
}

/** `data` is the data file, or its end, as a Blob. It ends with the id that the graph expects. */
export async function checkData(metadata, data) {
  if ((await data.slice(-metadata.data_id.length).text()) !== metadata.data_id) {
    throw new Error(`${metadata.data_file} is cut short or from another export`);
  }
}

export class Qwen {
  constructor(ort, session, metadata) {
    Object.assign(this, { ort, session, metadata });
    this.tokenizer = new Tokenizer(JSON.parse(metadata.tokenizer), {});
  }

  entry(key) {
    return JSON.parse(this.metadata[key]);
  }

  encode(prompt) {
    const ids = (text) => this.tokenizer.encode(text, { add_special_tokens: false }).ids;
    if (!this.metadata.chat_template) return [...this.entry("bos_ids"), ...ids(prompt)];
    const variables = { messages: [{ role: "user", content: prompt }], add_generation_prompt: true };
    return ids(new Template(this.metadata.chat_template).render({ ...this.entry("special_tokens"), ...variables }));
  }

  async *tokens(promptIds, maxNewTokens) {
    const { Tensor } = this.ort;
    const int64 = (values, shape) => new Tensor("int64", BigInt64Array.from(values, BigInt), shape);
    const [ids, context] = [[...promptIds], this.entry("max_positions")];
    if (!ids.length || ids.length >= context) throw new Error(`${ids.length} tokens do not suit a context of ${context}`);
    if (ids.some((id) => id >= this.entry("vocab_size"))) throw new Error("a token is outside the model's vocabulary");
    const feeds = {};
    const pastNames = this.session.inputNames.filter((name) => name.startsWith("past_key_values"));
    const noPast = [1, this.entry("kv_heads"), 0, this.entry("head_dim")];
    for (const name of pastNames) feeds[name] = new Tensor("float32", [], noPast);

    for (let fed = 0; ids.length < Math.min(promptIds.length + maxNewTokens, context); ) {
      const chunk = ids.slice(fed, fed + PREFILL_CHUNK);
      fed += chunk.length;
      feeds.num_logits_to_keep = int64([1], []); // made anew, since a run in a worker takes its inputs away
      feeds.input_ids = int64(chunk, [1, chunk.length]);
      feeds.attention_mask = int64(Array(fed).fill(1), [1, fed]);
      const outputs = await this.session.run(feeds);
      for (const name of pastNames) feeds[name] = outputs[name.replace("past_key_values", "present")];
      if (fed < ids.length) continue;

      const logits = outputs.logits.data.subarray(0, this.entry("sampled_ids"));
      const best = logits.reduce((leader, logit, id) => (logit > logits[leader] ? id : leader), 0);
      if (!Number.isFinite(logits[best])) throw new Error("non-finite logits");
      ids.push(best);
      yield best;
      if (this.entry("stop_ids").includes(best)) return;
    }
  }

  /** Yields { id, text } for each token. Text waits until its last character is whole. */
  async *stream(prompt, maxNewTokens = 256) {
    const [ids, options] = [[], { skip_special_tokens: true, clean_up_tokenization_spaces: false }];
    let [whole, shown] = ["", 0];
    for await (const id of this.tokens(this.encode(prompt), maxNewTokens)) {
      if (!this.entry("stop_ids").includes(id)) {
        ids.push(id);
        whole = this.tokenizer.decode(ids, options);
      }
      const text = whole.replace(/\uFFFD+$/, "").slice(shown);
      shown += text.length;
      yield { id, text };
    }
    if (whole.length > shown) yield { text: whole.slice(shown) };
  }
}
