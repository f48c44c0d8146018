// Holds one model, off the page's thread. Takes { graph, others }, then { prompt, maxNewTokens } and "stop".
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { checkData, Qwen, readMetadata } from "./qwen.js";

const LARGEST_FILE = 2 ** 31 - 2 ** 21; // browsers allocate no larger buffer
let qwen, stopping;

function checkSize(file) {
  if (file.size <= LARGEST_FILE) return;
  const size = (file.size / 1e9).toFixed(1);
  throw new Error(`${file.name} has ${size} GB, and a browser takes about 2 GB; export in int4, or pick a smaller model`);
}

async function read(file) {
  const [bytes, step] = [new Uint8Array(file.size), 2 ** 24];
  for (let at = 0; at < file.size; at += step) {
    bytes.set(new Uint8Array(await file.slice(at, at + step).arrayBuffer()), at);
    postMessage({ progress: at / file.size });
  }
  return bytes;
}

async function load({ graph, others }) {
  checkSize(graph);
  const bytes = await read(graph);
  const [metadata, externalData] = [readMetadata(bytes), []];
  if (metadata.data_file) {
    const data = others.findLast((file) => file.name === metadata.data_file);
    if (!data) return { missing: metadata.data_file };
    checkSize(data);
    await checkData(metadata, data.size, data);
    externalData.push({ path: metadata.data_file, data: await read(data) });
  }
  postMessage({ progress: null }); // ONNX Runtime does not report how far it is
  const session = await ort.InferenceSession.create(bytes, { externalData }).catch((error) => {
    throw new Error(`the model did not load, most likely for lack of memory; export in int4 (${error.message ?? error})`);
  });
  qwen = new Qwen(ort, session, metadata);
  return { precision: metadata.precision };
}

/** Lets a waiting message in. A timer would be slowed to a second in a hidden tab. */
function breathe() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}

async function generate({ prompt, maxNewTokens }) {
  stopping = false;
  for await (const { id, text, ending } of qwen.stream(prompt, maxNewTokens)) {
    postMessage({ id, text });
    await breathe();
    if (ending || stopping) return { ending: ending ?? "stopped" };
  }
}

onmessage = async ({ data: request }) => {
  if (request === "stop") return (stopping = true);
  try {
    postMessage({ result: await (request.graph ? load(request) : generate(request)) });
  } catch (error) {
    postMessage({ error: error.message ?? String(error) });
  }
};
