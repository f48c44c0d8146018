"""From a source to its config, stages of weights, tokenizer and template."""
