const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const ENDINGS = {
  stop: "Done",
  length: "Cut off at the longest answer, which you can raise",
  context: "Cut off, as the model's context is full",
  stopped: "Stopped",
};
// Of the data files, `offered` are the latest and have met no graph yet, and `all` holds earlier ones too.
const picked = { graph: undefined, offered: [], all: [] };
let model; // the one that works: { worker, name }

/** A button with `disabled` would lose the keyboard's focus. */
const allow = (button, allowed) => button.setAttribute("aria-disabled", !allowed);
const isAllowed = (button) => button.getAttribute("aria-disabled") === "false";

function say(text, className = "") {
  if (text !== ui.status.textContent) Object.assign(ui.status, { textContent: text, className });
}

/** Run one task with the controls locked, and show its outcome. */
async function act(doing, task) {
  const focused = document.activeElement;
  ui.files.disabled = true;
  allow(ui.generate, false);
  Object.assign(ui.progress, { hidden: false, value: 0 });
  say(doing);
  try {
    say(await task());
  } catch (error) {
    say(`Error: ${error.message}.`, "error");
  }
  ui.progress.hidden = true;
  ui.files.disabled = false;
  allow(ui.stop, false);
  allow(ui.generate, model);
  if (focused === ui.files && document.activeElement === document.body) focused.focus();
}

/** The worker's result. What it says on the way goes to the progress bar, or to `onText`. */
function ask(worker, request, onText) {
  return new Promise((resolve, reject) => {
    worker.onerror = (event) =>
      reject(new Error(event.message ?? "the libraries did not load; run npm ci in this folder, then reload"));
    worker.onmessage = ({ data }) => {
      if (data.error) reject(new Error(data.error));
      else if (data.result) resolve(data.result);
      else if (data.progress === null) ui.progress.removeAttribute("value");
      else if ("progress" in data) ui.progress.value = data.progress;
      else onText(data);
    };
    worker.postMessage(request);
  });
}

const isGraph = (file) => /\.onnx$/i.test(file.name);

/** Under any other name, a data file is known by the id at its end. */
async function isData(file) {
  return !isGraph(file) && (/data$/i.test(file.name) || /^[0-9a-f]{64}$/.test(await file.slice(-64).text()));
}

/** Picks add up, so the two files can come in either order. Returns the files to try. */
async function addPick(files) {
  for (const file of files) void file.size; // Chromium notes it at first use, and would give 0 for a file moved by then
  const [graphs, data] = [files.filter(isGraph), []];
  for (const file of files) if (await isData(file)) data.push(file);
  if (graphs.length > 1) throw new Error("pick one .onnx file at a time");
  if (!graphs.length && !data.length) {
    throw new Error(`${files[0].name} is not part of an export; pick the .onnx file and its .data file`);
  }
  picked.graph = graphs[0] ?? picked.graph;
  if (data.length) picked.offered = data;
  picked.all.unshift(...data);
  const strays = files.filter((file) => !graphs.includes(file) && !data.includes(file));
  // An earlier data file serves a graph picked alone, and never stands in for one just picked.
  return { graph: picked.graph, offered: picked.offered, spare: data.length ? [] : picked.all, strays };
}

const unusedNote = (files) =>
  files.length ? ` Not used, as no part of this export: ${files.map(({ name }) => name).join(", ")}.` : "";

/** Each try has its own worker: the working model outlasts a failure, and only a worker's end gives memory back. */
async function load({ strays, ...files }) {
  if (!files.graph) return `Now pick the .onnx file too.${unusedNote(strays)}`;
  picked.offered = []; // they are blamed once at most
  const [worker, { name }] = [new Worker("worker.js", { type: "module" }), files.graph];
  let unused = worker;
  try {
    const { missing, precision, singleFile, used } = await ask(worker, files);
    if (missing) return `Now pick the data file of ${name} too.${unusedNote(strays)}`;
    [unused, model] = [model?.worker, { worker, name }];
    if (singleFile) picked.graph = undefined; // a later data file is not for it
    const others = files.offered.filter((_, index) => index !== used);
    return `Ready: ${name} (${precision}).${unusedNote([...strays, ...others])}`;
  } catch (error) {
    if ([" ", ":"].some((after) => error.message.startsWith(name + after))) picked.graph = undefined;
    throw error;
  } finally {
    unused?.terminate();
  }
}

async function generate() {
  const [ids, started] = [[], performance.now()];
  ui.answer.textContent = "";
  allow(ui.stop, true);
  const request = { prompt: ui.prompt.value, maxNewTokens: ui.length.valueAsNumber };
  const { ending } = await ask(model.worker, request, ({ id, text }) => {
    if (text) ui.answer.append(text);
    if (id === undefined) return;
    ids.push(id);
    ui.progress.hidden = true;
    if (isAllowed(ui.stop)) say("Generating…");
  });
  ui.answer.dataset.ids = JSON.stringify(ids);
  const count = ids.length === 1 ? "1 token" : `${ids.length} tokens`;
  return `${ENDINGS[ending]}: ${count} in ${((performance.now() - started) / 1000).toFixed(1)} s.`;
}

ui.files.onchange = async () => {
  const files = [...ui.files.files];
  ui.files.value = ""; // or picking the same files again would be no change
  if (!files.length) return;
  const working = model;
  await act("Loading…", () => addPick(files).then(load));
  if (model && model === working)
    ui.status.append(` The model from ${model.name} is still loaded; to change it, pick both files of another export.`);
};
ui.stop.onclick = () => {
  if (!isAllowed(ui.stop)) return;
  model.worker.postMessage("stop");
  allow(ui.stop, false);
  say("Stopping…");
};
ui.form.onsubmit = (event) => {
  event.preventDefault();
  if (isAllowed(ui.generate)) act("Reading the prompt…", generate);
};
say("Pick an export. It stays on this computer.");
