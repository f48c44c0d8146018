// node drive.js MODEL REQUESTS.json: prints what test_bindings.py checks.
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { Worker } from "node:worker_threads";
import { Model, QwenError } from "qwen-onnx";

const requests = JSON.parse(readFileSync(process.argv[3], "utf8"));
let model = await Model.open(process.argv[2], { threads: 1 });
const seen = {};

async function read(name, each, signal) {
  const events = [];
  try {
    for await (const event of model.generate(requests[name], { signal })) {
      events.push(event);
      await each?.();
    }
  } catch (error) {
    if (!(error instanceof QwenError) && error !== signal?.reason) throw error;
    events.push(
      error instanceof QwenError ? { error: error.message, kind: error.kind } : { finish_reason: "cancelled" },
    );
  }
  return events;
}

for (const name of ["chat", "unicode", "tool", "unknown", "overlong", "shortened"]) seen[name] = await read(name);
for await (const event of model.generate(requests.endless)) if (event) break;
seen.together = await Promise.all(Array.from({ length: 6 }, () => read("chat")));
seen.tokenize = await model.call("tokenize", requests.unicode);
seen.info = await model.call("info");
const atOnce = new AbortController();
seen.cancelled = await read("endless", () => atOnce.abort(), atOnce.signal);
seen.cancelled_waiting = await read("silent", undefined, AbortSignal.timeout(200));
const crowd = new AbortController();
const crowded = Promise.all(Array.from({ length: 6 }, () => read("silent", undefined, crowd.signal)));
await setTimeout(300);
await readFile(process.argv[3]); // which would wait for minutes, if those held the thread pool
crowd.abort();
seen.crowded = await crowded;
const waiting = read("silent");
seen.closed = await read("endless", () => model.close());
seen.closed_waiting = await waiting;
seen.after_close = await read("chat");
seen.missing = await Model.open(`${process.argv[2]}é`).catch((error) => error.message);
const inWorker = `import(${JSON.stringify(import.meta.resolve("qwen-onnx"))}).then(async ({ Model }) => {
  const { parentPort, workerData } = require("node:worker_threads");
  const reply = (await Model.open(workerData.path, { threads: 1 })).generate(workerData.request);
  for await (const event of reply) parentPort.postMessage(event);
})`;
const worker = new Worker(inWorker, { eval: true, workerData: { path: process.argv[2], request: requests.endless } });
await once(worker, "message");
await worker.terminate(); // in the middle of a wait
await setTimeout(200);
model = await Model.open(requests.seeing, requests.adapted);
seen.pictured = await read("pictured");
console.log(JSON.stringify(seen));
