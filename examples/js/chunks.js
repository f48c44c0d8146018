// How many of a prompt's tokens to feed at once. Short steps can be stopped, but each step also has a fixed cost,
// which is large on WebAssembly for quantized weights.
const [SMALLEST, LARGEST, GROWTH] = [4, 256, 4];
const SHORT_MILLISECONDS = 400;
const FIXED_COSTS_IN_A_STEP = 4;

export class ChunkSizer {
  size = SMALLEST;
  #quickest = Infinity; // of all steps, so no less than the fixed cost
  #lastPerToken = Infinity;

  /** Takes the time of a step of `size` tokens, and sets the next size. */
  observe(milliseconds) {
    const perToken = milliseconds / this.size;
    this.#quickest = Math.min(this.#quickest, milliseconds);
    const allowed = Math.max(SHORT_MILLISECONDS, FIXED_COSTS_IN_A_STEP * this.#quickest);
    const stillFalling = perToken < this.#lastPerToken / 2;
    const wanted = Math.min(stillFalling ? LARGEST : allowed / perToken, GROWTH * this.size, LARGEST);
    this.size = SMALLEST * Math.max(1, Math.floor(wanted / SMALLEST));
    this.#lastPerToken = perToken;
  }
}
