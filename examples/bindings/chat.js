import { Model } from "qwen-onnx";

const model = await Model.open(process.argv[2]);
const messages = [{ role: "user", content: process.argv[3] }];
for await (const event of model.generate({ messages, max_new_tokens: 64 })) {
  process.stdout.write(event.content ?? "");
}
await model.close();
