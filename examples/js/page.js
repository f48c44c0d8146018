const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const ENDINGS = {
  stop: "Done",
  length: "Cut off at the longest answer, which you can raise",
  context: "Cut off, as the model's context is full",
  stopped: "Stopped",
};
const picked = { graph: undefined, others: [] };
let worker, ready;

/** Run one task with the controls locked, and show its outcome. */
async function act(doing, task) {
  ui.files.disabled = ui.generate.disabled = true;
  Object.assign(ui.status, { textContent: doing, className: "" });
  try {
    ui.status.textContent = await task();
  } catch (error) {
    Object.assign(ui.status, { textContent: `Error: ${error.message}.`, className: "error" });
  }
  ui.progress.hidden = ui.stop.disabled = true;
  ui.files.disabled = false;
  ui.generate.disabled = !ready;
}

/** The worker's result. What it says on the way goes to `onNews`. */
function ask(request, onNews) {
  return new Promise((resolve, reject) => {
    worker.onerror = (event) => reject(new Error(event.message ?? "the libraries did not load; run npm ci in this folder, then reload"));
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : data.result ? resolve(data.result) : onNews(data));
    worker.postMessage(request);
  });
}

function showProgress({ progress }) {
  if (progress === null) ui.progress.removeAttribute("value");
  else ui.progress.value = progress;
}

/** Picks add up, so the two files can come in either order. */
async function load(files) {
  const isGraph = (file) => file.name.toLowerCase().endsWith(".onnx");
  if (files.filter(isGraph).length > 1) throw new Error("pick one .onnx file at a time");
  if (!files.some((file) => isGraph(file) || /data$/i.test(file.name))) {
    throw new Error(`${files[0].name} is not part of an export; pick the .onnx file and its .data file`);
  }
  picked.graph = files.find(isGraph) ?? picked.graph;
  picked.others.push(...files.filter((file) => !isGraph(file)));
  if (!picked.graph) return "Now pick the .onnx file too.";
  worker?.terminate(); // WebAssembly gives memory back in no other way
  [worker, ready] = [new Worker("worker.js", { type: "module" }), false];
  Object.assign(ui.progress, { hidden: false, value: 0 });
  const { missing, precision } = await ask(picked, showProgress);
  if (missing) return `Now pick ${missing} too.`;
  ready = true;
  return `Ready: ${picked.graph.name} (${precision}).`;
}

async function generate() {
  const [ids, started] = [[], performance.now()];
  ui.answer.textContent = "";
  ui.stop.disabled = false;
  const { ending } = await ask({ prompt: ui.prompt.value, maxNewTokens: ui.length.valueAsNumber }, ({ id, text }) => {
    if (text) ui.answer.append(text);
    if (id !== undefined) ids.push(id);
  });
  ui.answer.dataset.ids = JSON.stringify(ids);
  return `${ENDINGS[ending]}: ${ids.length} tokens in ${((performance.now() - started) / 1000).toFixed(1)} s.`;
}

ui.files.onchange = () => {
  const files = [...ui.files.files];
  ui.files.value = ""; // or picking the same files again would be no change
  if (files.length) act("Loading…", () => load(files));
};
ui.stop.onclick = () => {
  worker.postMessage("stop");
  ui.stop.disabled = true;
};
ui.form.onsubmit = (event) => {
  event.preventDefault();
  act("Generating…", generate);
};
ui.status.textContent = "Pick an export. It stays on this computer.";
