"""Random checkpoints with the outliers of a trained model, which plain random weights lack."""

import torch

from checkpoints import TOKENIZER_SIZE, byte_tokenizer, edit_tensors, make_checkpoint

HEAD_DIM = 64
FIRST_TOKEN = byte_tokenizer().token_to_id("T")  # with which the gate's passage begins
MASSIVE, HUGE, LOUD = [5, 41], [9, 30, 58], [2, 47]  # channels of the stream
READERS = ("q_proj", "k_proj", "v_proj", "in_proj", "gate_proj", "up_proj", "mlp.gate.", "expert_gate", "lm_head")


def make_trained_checkpoint(folder, family, seed=0):
    """In bf16, as they are released."""
    settings = {"head_dim": HEAD_DIM, "rope_theta": 1e6} | ({"attention_bias": True} if family == "llama" else {})
    make_checkpoint(folder, family, **settings)
    torch.manual_seed(seed)
    stores_less_1 = family.startswith(("qwen3_5", "qwen3_next"))
    edit_tensors(
        folder, lambda tensors: {name: _trained(name, each, stores_less_1).bfloat16() for name, each in tensors.items()}
    )
    return folder


def _trained(name, tensor, stores_less_1):
    if "norm" in name and "linear_attn" not in name:
        return _gains(name, tensor + stores_less_1) - float(stores_less_1)
    if name.endswith(("q_proj.bias", "k_proj.bias")):
        return _biases(tensor, 340 if "k_proj" in name else 34)
    if tensor.dim() != 2:
        return tensor
    if "embed_tokens" in name:
        tensor[:, HUGE] *= 10
        tensor[FIRST_TOKEN, MASSIVE] = 1000 * tensor.norm(dim=1).median()
    if any(reader in name for reader in READERS):
        tensor[:, LOUD] /= 25
    if "up_proj" in name:
        tensor[3] *= 40
        tensor[7:9] = 0  # dead neurons
    if "down_proj" in name:
        tensor[:, 3] /= 20
        tensor[HUGE] *= 4
        tensor[11] = 0
    if "embed_tokens" in name or "lm_head" in name:
        tensor[TOKENIZER_SIZE:] = 0  # padding
    return tensor


def _gains(name, gains):
    if "k_norm" in name or "q_norm" in name:  # one slow pair of channels is huge in the keys and tiny in the queries
        gains[[len(gains) // 2 - 1, -1]] = 50 if "k_norm" in name else 0.05
    else:
        gains[MASSIVE], gains[HUGE], gains[LOUD] = 0.01, 0.2, 50
    return gains


def _biases(bias, largest):
    """As in Qwen2.5, the huge ones are in the channels that RoPE turns slowly."""
    slow = bias.view(-1, 2, HEAD_DIM // 2)[..., -6:]
    slow.copy_(largest * (1 - torch.rand_like(slow) / 2))
    return bias
