// Damaged weights still give fluent text, so they are held to the hashes that the export stored.
const [MARK, HASH_BYTES] = ["qwen_onnx.samples=", 64];
const [SAMPLES, SAMPLE_BYTES, QUICK_BYTES] = [1024, 4096, 2 ** 24];

async function sha256(pieces) {
  if (!crypto.subtle) throw new Error("the weights cannot be checked here; open this page on localhost, or by HTTPS");
  const digest = await crypto.subtle.digest("SHA-256", await new Blob(pieces).arrayBuffer());
  return Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Evenly spread, from the first byte to the last. */
function samples(bytes) {
  const room = Math.max(0, bytes.length - SAMPLE_BYTES);
  const starts = new Set(Array.from({ length: SAMPLES }, (_, index) => Math.floor((room * index) / (SAMPLES - 1))));
  return [...starts].map((start) => bytes.subarray(start, start + SAMPLE_BYTES));
}

/** What each of the two hashes is of, and the hashes. Nothing for an older file, which stores no such pair. */
function stored(metadata, bytes, graph) {
  const id = metadata.data_id;
  if (!metadata.data_file) {
    const isAsWritten = id && graph.byteOffset + graph.length === Number(metadata.graph_end);
    return isAsWritten && [graph, id.slice(0, HASH_BYTES), graph, id.slice(HASH_BYTES)];
  }
  const start = bytes.length - 2 * HASH_BYTES - MARK.length;
  const record = new TextDecoder().decode(bytes.subarray(start, -HASH_BYTES));
  const [whole, tensors] = [bytes.subarray(0, -HASH_BYTES), bytes.subarray(0, start)];
  return record.startsWith(MARK) && [whole, id, tensors, record.slice(MARK.length)];
}

/** `bytes` are those of the file that has the weights, and `graph` the part of the .onnx file that is its graph. */
export async function checkWeights(metadata, name, bytes, graph) {
  const [whole, wholeHash, sampled, samplesHash] = stored(metadata, bytes, graph) || [];
  if (!whole) return;
  const [pieces, expected] = whole.length <= QUICK_BYTES ? [[whole], wholeHash] : [samples(sampled), samplesHash];
  if ((await sha256(pieces)) !== expected)
    throw new Error(`${name} is damaged: the weights do not match their stored hash; copy or export it again`);
}
