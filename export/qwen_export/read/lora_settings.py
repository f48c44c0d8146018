"""An adapter_config.json. Each key is honoured, known to change no result, or refused by name."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from qwen_export.read.jsonfile import read_json
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.format.contract import Task

_log = logging.getLogger("qwen_export")

ADAPTER_CONFIG = "adapter_config.json"
# Where it came from, how it was trained, or which modules have tensors, which the tensors say too.
NO_EFFECT = {
    *("base_model_name_or_path", "revision", "inference_mode", "lora_dropout", "runtime_config", "_custom_modules"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("unsloth_fixed", "unsloth_training_method", "unsloth_load_in_4bit"),
    # These count only beside a setting that is checked.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
    "fan_in_fan_out",  # peft turns it off for every kind of layer that these models have
}
_MERGE_IT = "this is not supported; merge the adapter with peft"
_UNKNOWN = "this key is not known; remove it if it is only a note, or else merge the adapter with peft"
REFUSED = {
    "alora_invocation_tokens": "such an adapter acts on part of a text only, so it cannot be merged",
    "arrow_config": "such an adapter chooses among others for each token, so it cannot be merged",
    "lora_bias": _MERGE_IT,
    "layer_replication": _MERGE_IT,
    "kasa_config": _MERGE_IT,
    "megatron_config": _MERGE_IT,
    "use_bdlora": _MERGE_IT,
    "use_qalora": _MERGE_IT,
}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # the others change the base's weights
_TASKS = {"CAUSAL_LM": Task.GENERATE, "FEATURE_EXTRACTION": Task.EMBED, "SEQ_CLS": Task.RERANK}
_OTHER_HEADS = ("TOKEN_CLS", "QUESTION_ANS")
_NOTES = ("_", "unsloth")  # how the keys begin that trainers add for themselves, and peft drops
# Variants that differ from LoRA only while they train, and the tensors that they keep for it.
_TRAINING_AIDS = {"velora_config": ".lora_velora_embed", "monteclora_config": ".lora_monteclora_sampler."}
_UNSLOTH_EXPERTS = "unsloth_fused_expert_lora"


class LoraSettings:
    def __init__(self, folder: Path) -> None:
        self.saved = saved = JsonObject(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
        if saved.get("peft_type") != "LORA":
            saved.refuse("peft_type", "only LORA adapters are supported; merge the adapter with peft, if it can")
        if saved.get("init_lora_weights", True) not in PLAIN_STARTS:
            saved.refuse("init_lora_weights", "this changed the base's weights; save it again as plain LoRA")
        if saved.get("bias", "none") not in ("none", "all", "lora_only"):  # trained biases are saved whole
            saved.refuse("bias", "must be none, all or lora_only")
        self.task = self._task()
        self._rank, self._ranks = saved.count("r", 8), self._by_module("rank_pattern")
        self._alpha, self._alphas = saved.positive("lora_alpha", 8), self._by_module("alpha_pattern")
        self._stabilized, self.dora = saved.flag("use_rslora"), saved.flag("use_dora")
        self.keeps_tie = saved.flag("ensure_weight_tying")
        self.copied = [name.rpartition(".")[2] for name in self._names("modules_to_save")]
        self.training_aids = [part for key, part in _TRAINING_AIDS.items() if saved.get(key) is not None]
        self._parameters = self._names("target_parameters")
        self._tokens = self._token_indices()
        # Before 0.19.1, peft took the rows of a stack of experts for its inputs. It began to save its version in 0.18.
        version = tuple(map(int, re.findall(r"\d+", str(saved.get("peft_version", "")))[:3]))
        self.transposes_stacks = version < (0, 19, 1)
        self._layout, self._layouts = saved.get("lora_B_layout"), self._unsloth_layouts()
        self._is_unsloths = "unsloth_" in str([saved.get("auto_mapping"), *saved.unread()])
        self._check_the_rest()

    def rank(self, target: str) -> int:
        return int(_lookup(self._ranks, target, self._rank))

    def scale(self, target: str) -> float:
        rank = self.rank(target)
        return _lookup(self._alphas, target, self._alpha) / (math.sqrt(rank) if self._stabilized else rank)

    def target(self, module: str) -> str:
        """The name that the patterns are matched against."""
        parameter = f"{module}.weight"
        return parameter if any(_ends_with(parameter, name) for name in self._parameters) else module

    def tokens(self, module: str) -> list[int]:
        """The rows of the module that were trained."""
        return next((rows for name, rows in self._tokens.items() if _ends_with(module, name)), [])

    def groups_by_expert(self, stack: str) -> bool:
        """Whether an expert's columns of B are neighbours, as some versions of unsloth train them. In peft, not."""
        layout = self._layouts.get(stack) or self._layouts.get("") or self._layout
        if layout not in ("rank_major", "grouped_by_expert") and (layout or self._is_unsloths):
            self.saved.refuse(
                "lora_B_layout",
                "unsloth has packed experts in two ways; set it to grouped_by_expert if the unsloth that trained "
                "this did not save the key, or to rank_major for peft's way",
            )
        return bool(layout == "grouped_by_expert")

    def _task(self) -> Task | None:
        name = self.saved.get("task_type")
        if name in _OTHER_HEADS:
            self.saved.refuse("task_type", f"only {', '.join(_TASKS)} are supported")
        if name not in (None, *_TASKS):  # such as SEQ_2_SEQ_LM, copied from a script for another model
            _log.warning("%s: task_type is %.60r, which changes no weight, so it is left out", self.saved.origin, name)
        return _TASKS.get(str(name))

    def _unsloth_layouts(self) -> dict[str, Any]:
        """By stack, and under no name for all of them."""
        try:
            record = self.saved.get(_UNSLOTH_EXPERTS) or {}
            layouts = {name: own.get("lora_B_layout") for name, own in record.get("parameters", {}).items()}
        except AttributeError:
            self.saved.refuse(_UNSLOTH_EXPERTS, "must be unsloth's record of how experts are packed")
        if record.get("lora_A_layout", "grouped_by_expert") != "grouped_by_expert":
            self.saved.refuse(_UNSLOTH_EXPERTS, "this lora_A_layout is not supported")
        return layouts | {"": record.get("lora_B_layout")}

    def _check_the_rest(self) -> None:
        for key, value in self.saved.unread().items():
            if key in NO_EFFECT:
                continue
            if key.startswith(_NOTES):
                _log.warning("%s: the key %s is not known; it is left out, as in peft", self.saved.origin, key)
            elif value is not False and value not in (None, "", [], {}):
                self.saved.refuse(key, REFUSED.get(key, _UNKNOWN))
            elif key not in REFUSED:
                _log.warning("%s: the key %s is not known; it is not set, so it is left out", self.saved.origin, key)

    def _names(self, key: str) -> list[str]:
        names = self.saved.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.saved.refuse(key, "must be a list of names")
        return names

    def _token_indices(self) -> dict[str, list[int]]:
        value = self.saved.get("trainable_token_indices", {})
        by_module = value if isinstance(value, dict) else {"embed_tokens": value}
        for rows in by_module.values():
            if not isinstance(rows, list) or not all(type(row) is int and row >= 0 for row in rows):
                self.saved.refuse("trainable_token_indices", "must be a list of token ids, or map modules to such")
        return by_module

    def _by_module(self, key: str) -> dict[re.Pattern[str], float]:
        values = self.saved.get(key, {})
        if not isinstance(values, dict):
            self.saved.refuse(key, "must map patterns of module names to numbers")
        numbers = JsonObject(values, f"{self.saved.origin}: {key}")
        try:
            return {re.compile(rf"(.*\.)?({name})"): numbers.positive(name) for name in values}
        except re.error as error:
            self.saved.refuse(key, f"has a pattern that is not a regular expression ({error})")


def _lookup(patterns: dict[re.Pattern[str], float], target: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if pattern.fullmatch(target)), default)


def _ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")
