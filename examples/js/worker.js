// Holds one model, off the page's thread. Takes { graph, offered, spare }, then { prompt, maxNewTokens } and "stop".
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { explain, LoadError } from "./failures.js";
import { findData, read } from "./files.js";
import { checkWeights } from "./integrity.js";
import { graphIn, Qwen, readMetadata } from "./qwen.js";

let qwen, stopping;

const report = (progress) => postMessage({ progress });

function metadataOf(graph, bytes) {
  try {
    return readMetadata(bytes);
  } catch (cause) {
    throw new Error(`${graph.name}: ${cause.message}`, { cause });
  }
}

async function load({ graph, offered, spare }) {
  const bytes = await read(graph, report);
  const [metadata, externalData] = [metadataOf(graph, bytes), []];
  let holder = graph; // of the weights
  if (metadata.data_file) {
    holder = await findData(metadata, offered, spare);
    if (!holder) return { missing: true };
    externalData.push({ path: metadata.data_file, data: await read(holder, report) });
  }
  await checkWeights(metadata, holder.name, externalData[0]?.data ?? bytes, graphIn(bytes));
  report(null); // ONNX Runtime does not say how far it is
  const session = await ort.InferenceSession.create(bytes, { externalData }).catch((cause) => {
    throw new LoadError(graph.name, cause);
  });
  qwen = new Qwen(ort, session, metadata);
  return { precision: metadata.precision, singleFile: !metadata.data_file, used: offered.indexOf(holder) };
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
  for await (const { id, text, ending } of qwen.stream(prompt, maxNewTokens, report)) {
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
    postMessage({ error: explain(error) });
  }
};
