// ONNX Runtime's errors have no types, so their text has to tell the cause.
const NO_MEMORY = /bad_alloc|out of memory|\bOOM\b|(failed to|could not|cannot) allocate|allocation failed/i;
const NO_RUNTIME = /no available backend/i;

const textOf = (error) => error.message ?? String(error);

/** ONNX Runtime made no session. */
export class LoadError extends Error {
  constructor(graphName, cause) {
    super(textOf(cause), { cause });
    this.graphName = graphName;
  }
}

/** What to tell the user. */
export function explain(error) {
  const text = textOf(error);
  if (NO_MEMORY.test(text)) {
    return `the browser ran out of memory; reload the page, export in int4, or pick a smaller model (${text})`;
  }
  if (NO_RUNTIME.test(text)) {
    return `ONNX Runtime's WebAssembly files are missing or damaged; run npm ci in this folder, then reload (${text})`;
  }
  if (!(error instanceof LoadError)) return text;
  const fault = "is damaged, or needs an operator that this ONNX Runtime lacks";
  return `${error.graphName} ${fault}; copy or export it again (${text})`;
}
