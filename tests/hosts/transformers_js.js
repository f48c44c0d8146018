// node transformers_js.js FOLDER PROMPT COUNT [OTHER]: the greedy ids that transformers.js generates from a hub layout.
// With another prompt, the two go as a padded batch.
import { AutoModelForCausalLM, AutoTokenizer, env } from "@huggingface/transformers";

const [folder, content, count, other] = process.argv.slice(2);
env.allowRemoteModels = false;
const tokenizer = await AutoTokenizer.from_pretrained(folder);
const model = await AutoModelForCausalLM.from_pretrained(folder);
if (other) {
  Object.assign(tokenizer, { padding_side: "left", pad_token_id: 0 });
  await model.generate({ ...tokenizer([content, other], { padding: true }), max_new_tokens: 1 });
}
const inputs = tokenizer.apply_chat_template([{ role: "user", content }], {
  add_generation_prompt: true,
  return_dict: true,
});
const output = await model.generate({ ...inputs, max_new_tokens: Number(count), do_sample: false });
console.log(JSON.stringify(output.tolist()[0].slice(inputs.input_ids.dims[1]).map(Number)));
