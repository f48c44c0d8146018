"""ort-serve, with words put in its model's mouth. The model, its cache and all else run as they do for a user.

The model makes each of the $CALLS, and then says the password that its prompt shows. Each request's tokens, and
how many of them came from the cache, are added to the file $REQUESTS.
"""

import json
import os
import re
import sys
from pathlib import Path

from tokenizers import Tokenizer

from qwen_runtime.cli.serve import main
from qwen_runtime.engine.request import Request
from qwen_runtime.format.modelfile import read_metadata

tokenizer = Tokenizer.from_str(read_metadata(Path(sys.argv[1])).tokenizer)
calls = json.loads(os.environ["CALLS"])
answers = {}


def answer_to(prompt):
    thought = "I will look.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    if password := re.search(r"password is (\d+)", prompt):
        return f"{thought}It is {password[1]}.<|im_end|>"
    for tool, arguments in calls.items():
        if f'"name": "{tool}"' in prompt and f"<function={tool}>" not in prompt:
            parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
            return f"{thought}<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call><|im_end|>"
    return f"{thought}I cannot tell.<|im_end|>"


def sample(request, row):
    if request not in answers:
        answers[request] = tokenizer.encode(answer_to(tokenizer.decode(request.tokens, False))).ids
        with open(os.environ["REQUESTS"], "a") as log:
            print(json.dumps({"tokens": request.tokens, "cached": request.cached_tokens}), file=log)
    return answers[request][len(request.generated)]


Request._sample = sample
sys.exit(main())
