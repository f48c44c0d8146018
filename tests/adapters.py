"""A random LoRA adapter, as peft saves one."""

import torch
from safetensors.torch import load_file, save_file

from checkpoints import edit_json

RANK, ALPHA = 6, 12


def make_adapter(folder, base, seed=0, only="proj"):
    """On every matrix with this in its name, but for routed experts."""
    torch.manual_seed(seed)
    tensors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if only in name and weight.dim() == 2 and ".experts." not in name:
            stem = "base_model.model." + name.removesuffix("weight")
            tensors[f"{stem}lora_A.weight"] = torch.randn(RANK, weight.shape[1]) / 10
            tensors[f"{stem}lora_B.weight"] = torch.randn(len(weight), RANK) / 10
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(
        folder / "adapter_config.json", peft_type="LORA", r=RANK, lora_alpha=ALPHA, base_model_name_or_path=str(base)
    )
    return folder
