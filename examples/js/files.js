// Reads the files that the user picked. They may have been renamed before, and changed since.
import { checkData } from "./qwen.js";

const LARGEST_FILE = 2 ** 31 - 2 ** 21; // browsers allocate no larger buffer

function checkSize(file) {
  if (file.size <= LARGEST_FILE) return;
  const size = (file.size / 1e9).toFixed(1);
  throw new Error(
    `${file.name} has ${size} GB, and a browser takes about 2 GB; export in int4, or pick a smaller model`,
  );
}

/** A browser refuses to read a file that is no longer as it was when picked. */
async function readPart(file, start, end) {
  try {
    return new Uint8Array(await file.slice(start, end).arrayBuffer());
  } catch (cause) {
    throw new Error(`${file.name} has changed or moved since it was picked; pick it again`, { cause });
  }
}

export async function read(file, onProgress) {
  checkSize(file);
  const [bytes, step] = [new Uint8Array(file.size), 2 ** 24];
  for (let at = 0; at < file.size; at += step) {
    bytes.set(await readPart(file, at, at + step), at);
    onProgress(at / file.size);
  }
  return bytes;
}

async function check(metadata, file) {
  checkSize(file);
  const tail = await readPart(file, -metadata.data_id.length);
  await checkData(metadata, file.size, new Blob([tail]), file.name);
}

/** The file with the size and the id that the graph expects, if any. A fault is reported for `offered` ones only. */
export async function findData(metadata, offered, spare) {
  const faults = [];
  for (const file of new Set([...offered, ...spare])) {
    try {
      await check(metadata, file);
      return file;
    } catch (error) {
      if (offered.includes(file)) faults.push(error.message);
    }
  }
  if (faults.length) throw new Error(faults.join(". "));
}
