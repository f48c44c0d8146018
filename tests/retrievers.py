"""Templates of rerankers, for the tests that have sentence-transformers and for those that do not."""

BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN_PAIR_TEMPLATE = (
    BEFORE + "<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}" + AFTER + "\n"
)
OWN_PAIR_TEMPLATE = (
    "{% for m in messages %}{{ 'Q' if m.role == 'query' else m.role[0] }}: {{ m.content | trim }}|{% endfor %}"
    "<|im_start|>Fit?"
)
