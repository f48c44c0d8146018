"""A checkpoint with an MTP head, and transformers' reading of it."""

import torch
from transformers.modeling_layers import MtpModel

from checkpoints import edit_tensors, load_transformers, make_checkpoint


def add_mtp_head(folder):
    def add_head(tensors):
        layer = {name: tensor for name, tensor in tensors.items() if ".layers.2." in name}
        shapes = {f"layers.0.{name.partition('.layers.2.')[2]}": tensor.shape for name, tensor in layer.items()}
        [hidden] = shapes["layers.0.input_layernorm.weight"]
        shapes |= {f"{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        torch.manual_seed(1)
        for name, shape in (shapes | {"fc.weight": (hidden, 2 * hidden)}).items():
            tensors[f"mtp.{name}"] = torch.randn(shape) * (0.2 if len(shape) == 1 else 0.1)

    edit_tensors(folder, add_head)
    return folder


def make_mtp_checkpoint(folder, family):
    return add_mtp_head(make_checkpoint(folder, family))


@torch.no_grad()
def transformers_drafts(folder, ids, guesses):
    """The head's logits after each of ids[1:], and then after each further guess."""
    model = load_transformers(folder)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel.from_pretrained(model)
    hidden, tokens = model.model(torch.tensor([ids[:-1]])).last_hidden_state, ids[1:]
    for guess in [*guesses, None]:
        states = head.forward_layer(0, hidden, torch.arange(len(tokens))[None], None, input_ids=torch.tensor([tokens]))
        hidden, tokens = torch.cat([hidden, states[:, -1:]], 1), [*tokens, guess]
    return model.lm_head(states)[0].numpy()
