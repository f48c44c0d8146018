// node generate.js MODEL.onnx "PROMPT" [MAX_NEW_TOKENS]: the text goes to standard output, its ids to standard error.
// node generate.js MODEL.onnx --check: run the file's test vectors.
import { open, readFile, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { checkData, Qwen, readMetadata } from "./qwen.js";

process.env.ORT_DISABLE_TELEMETRY ??= "1"; // before ONNX Runtime loads
const ort = await import("onnxruntime-node");

async function answer(qwen, prompt, maxNewTokens) {
  const ids = [];
  for await (const { id, text } of qwen.stream(prompt, maxNewTokens)) {
    process.stdout.write(text);
    if (id !== undefined) ids.push(id);
  }
  console.log();
  console.error(JSON.stringify(ids));
}

try {
  const [path, prompt, maxNewTokens = 256] = process.argv.slice(2);
  if (!prompt || !(maxNewTokens >= 1)) throw new Error('usage: node generate.js MODEL.onnx "PROMPT" [MAX_NEW_TOKENS]');
  const metadata = readMetadata(await readFile(path));
  if (metadata.data_file) {
    const data = join(dirname(path), metadata.data_file);
    const [{ size }, file] = [await stat(data), await open(data)];
    const tail = new Uint8Array(Math.min(size, metadata.data_id.length));
    await file.read(tail, 0, tail.length, size - tail.length);
    await file.close();
    await checkData(metadata, size, new Blob([tail]));
  }
  const qwen = new Qwen(ort, await ort.InferenceSession.create(path), metadata);
  const vectors = await qwen.check(prompt === "--check");
  if (prompt !== "--check") await answer(qwen, prompt, Number(maxNewTokens));
  else if (vectors) console.log(`${vectors} test vectors agree`);
  else throw new Error("this export has no test vectors");
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
}
