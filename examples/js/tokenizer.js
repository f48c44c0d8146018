// By path, since a worker has no import map.
import { Tokenizer } from "./node_modules/@huggingface/tokenizers/dist/tokenizers.min.mjs";

const BYTE_LEVEL_WORDS = String.raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;

const split = (Regex) => ({ type: "Split", pattern: { Regex }, behavior: "Isolated", invert: false });

/**
 * The library's Digits knows only 0 to 9, and its ByteLevel has JavaScript's idea of white space.
 * Its Split reads a pattern as Python's tokenizers do, so both are restated as that.
 */
function restate(step) {
  if (step?.type === "Sequence") return { ...step, pretokenizers: step.pretokenizers.map(restate) };
  if (step?.type === "Digits") return split(step.individual_digits ? "\\p{N}" : "\\p{N}+");
  if (step?.type === "ByteLevel" && step.use_regex !== false && !step.add_prefix_space) {
    return { type: "Sequence", pretokenizers: [split(BYTE_LEVEL_WORDS), { ...step, use_regex: false }] };
  }
  return step;
}

/** `saved` is a parsed tokenizer.json. */
export function makeTokenizer(saved) {
  return new Tokenizer({ ...saved, pre_tokenizer: restate(saved.pre_tokenizer) }, {});
}
