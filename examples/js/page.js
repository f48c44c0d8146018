import * as ort from "onnxruntime-web";
import { checkData, Qwen, readMetadata } from "./qwen.js";

ort.env.wasm.proxy = true; // the model runs in a worker, so the page stays alive
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
let qwen;

/** Run one task with the controls locked, and show its outcome. */
async function act(doing, task) {
  ui.files.disabled = ui.generate.disabled = true;
  Object.assign(ui.status, { textContent: doing, className: "" });
  try {
    ui.status.textContent = await task();
  } catch (error) {
    Object.assign(ui.status, { textContent: `Error: ${error.message ?? error}`, className: "error" });
  }
  ui.progress.hidden = ui.stop.disabled = true;
  ui.files.disabled = false;
  ui.generate.disabled = !qwen;
}

async function read(file) {
  const [bytes, step] = [new Uint8Array(file.size), 2 ** 24];
  for (let at = 0; at < file.size; at += step) {
    bytes.set(new Uint8Array(await file.slice(at, at + step).arrayBuffer()), at);
    ui.progress.value += Math.min(step, file.size - at);
  }
  return bytes;
}

async function load(files) {
  await qwen?.session.release();
  qwen = undefined;
  const graph = files.find((file) => file.name.endsWith(".onnx"));
  if (!graph) throw new Error("pick the .onnx file too");
  Object.assign(ui.progress, { hidden: false, value: 0, max: files.reduce((sum, file) => sum + file.size, 0) });
  const bytes = await read(graph);
  const [metadata, externalData] = [readMetadata(bytes), []];
  if (metadata.data_file) {
    const data = files.find((file) => file.name === metadata.data_file);
    if (!data) throw new Error(`pick ${metadata.data_file} together with ${graph.name}`);
    await checkData(metadata, data);
    externalData.push({ path: metadata.data_file, data: await read(data) });
  }
  ui.progress.removeAttribute("value"); // ONNX Runtime does not report how far it is
  qwen = new Qwen(ort, await ort.InferenceSession.create(bytes, { externalData }), metadata);
  return `Ready: ${graph.name} (${metadata.precision}).`;
}

async function generate() {
  const [ids, started] = [[], performance.now()];
  ui.answer.textContent = "";
  ui.stop.disabled = false;
  for await (const { id, text } of qwen.stream(ui.prompt.value)) {
    ui.answer.append(text);
    if (id !== undefined) ids.push(id);
    if (ui.stop.disabled) break;
  }
  ui.answer.dataset.ids = JSON.stringify(ids);
  return `Done: ${ids.length} tokens in ${((performance.now() - started) / 1000).toFixed(1)} s.`;
}

ui.files.onchange = () => act("Loading…", () => load([...ui.files.files]));
ui.stop.onclick = () => (ui.stop.disabled = true);
ui.form.onsubmit = (event) => {
  event.preventDefault();
  act("Generating…", generate);
};
