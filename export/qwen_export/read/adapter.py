"""A PEFT LoRA adapter: which weight of the base each of its tensors changes, and how."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

from qwen_export.read.lora_settings import ADAPTER_CONFIG, LoraSettings
from qwen_export.read.merged import ALL, Factor, with_lengths, with_product, with_rows
from qwen_export.read.tensors import (
    EMBEDDING,
    FLOAT_TYPES,
    HEAD,
    SCORE,
    STACKS,
    Header,
    same_values,
    text_model_only,
    unstacked,
)
from qwen_export.read.weightfiles import read_headers
from qwen_runtime.errors import InputError

Entries = dict[str, Header]

_FACTOR = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.default)?(?:\.weight)?")
_ROWS = re.compile(r"(.+)\.trainable_tokens_delta(?:\.default)?")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)")


class Adapter:
    def __init__(self, file: Path, text_only: bool) -> None:
        """With `text_only`, the base may have a vision tower that is left out, and what was trained in it goes too."""
        self.settings = LoraSettings(file.parent)
        self.vocab_size: int | None = None  # if it has tables of its own
        headers = {key.removeprefix("base_model.model."): header for key, header in read_headers([file]).items()}
        if not headers:
            raise InputError(f"{file}: has no tensors; save the adapter again")
        # Each by its module's path. That of factors keeps its wrappers, which tell two pairs on one module apart.
        self._factors: dict[str, Entries] = defaultdict(dict)
        self._rows: Entries = {}
        self._whole: Entries = {}
        own = text_model_only(headers) if text_only else headers
        self.left_out = {key: header for key, header in headers.items() if key not in own}
        for key, header in own.items():
            is_frozen_copy = ".original_module." in key and key.replace(".original_module.", ".") in headers
            if not is_frozen_copy and not any(part in key for part in self.settings.training_aids):
                self._sort(key, header)

    def apply(self, base: Entries, tied: bool) -> Entries:
        """`tied` is what the base's config says."""
        entries = base | self._saved_whole(base, tied)
        for path, factors in self._factors.items():
            module = _WRAPPERS.sub("", path)
            if module.endswith(".mlp.experts"):
                entries |= self._merged_stack(entries, module, factors)
            else:
                entries |= self._merged(entries, module, factors)
        return entries | self._with_tokens(entries, tied)

    def _sort(self, key: str, header: Header) -> None:
        if header.dtype not in FLOAT_TYPES:
            raise InputError(f"{header.file}: {header.key} is {header.dtype}, and an adapter's tensors must be floats")
        path = _WRAPPERS.sub("", key)
        if match := _FACTOR.fullmatch(key):
            self._factors[match[1]][match[2]] = header
        elif match := _ROWS.fullmatch(path):
            self._rows[match[1]] = header
        else:
            self._whole[_inside_model(path)] = header

    def _saved_whole(self, base: Entries, tied: bool) -> Entries:
        whole = unstacked(self._whole)
        for name, header in whole.items():
            if name not in base and name not in (HEAD, SCORE):
                raise _unused(header)
        for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            if name in whole and whole[name].shape:
                self.vocab_size = whole[name].shape[0]
                # peft trains a copy of a module to save, and loads any other in place, where a tie still holds.
                is_shared = self.settings.keeps_tie or name.partition(".")[0] not in self.settings.copied
                if tied and is_shared and other in base and other not in whole and same_values(base[name], base[other]):
                    whole[other] = whole[name]
        return whole

    def _merged(self, entries: Entries, module: str, factors: Entries) -> Entries:
        name, target = _matrix_name(entries, module, _first(factors)), self.settings.target(module)
        (rows, columns), rank = entries[name].shape, self.settings.rank(target)
        if is_lookup := "embedding_A" in factors:  # its factors are those of its transpose
            expected: dict[str, tuple[int, ...]] = {"embedding_A": (rank, rows), "embedding_B": (columns, rank)}
        else:
            expected = {"A": (rank, columns), "B": (rows, rank)}
        if self.settings.dora:
            expected["magnitude_vector"] = (columns if is_lookup else rows,)
        if _shapes(factors) != expected:
            raise _misfit(module, factors, expected)
        left, right = (
            Factor(factors[part], transposed=is_lookup)
            for part in (("embedding_A", "embedding_B") if is_lookup else ("B", "A"))
        )
        merged = with_product(entries[name], left, right, self.settings.scale(target))
        if self.settings.dora:
            merged = with_lengths(merged, factors["magnitude_vector"], axis=0 if is_lookup else 1)
        return {name: merged}

    def _merged_stack(self, entries: Entries, module: str, factors: Entries) -> Entries:
        """One pair of factors holds those of every expert. Only their shapes say which stack they are for."""
        stem = _inside_model(module)
        count = next(number for number in itertools.count() if f"{stem}.{number}.down_proj.weight" not in entries)
        if not count:
            raise _unused(_first(factors))
        expected = {}
        for stack, kinds in STACKS.items():
            height, columns = entries[_matrix_name(entries, f"{module}.0.{kinds[0]}", _first(factors))].shape
            rows, width = height * len(kinds), self.settings.rank(f"{module}.{stack}") * count
            expected[stack] = {"A": (width, columns), "B": (rows, width)}
            fits, fits_transposed = (
                _shapes(factors) == each for each in (expected[stack], {"A": (width, rows), "B": (columns, width)})
            )
            if fits or fits_transposed:
                transposed = self.settings.transposes_stacks if fits == fits_transposed else fits_transposed
                return self._merged_experts(entries, module, stack, count, factors, transposed)
        raise _misfit(module, factors, expected)

    def _merged_experts(
        self, entries: Entries, module: str, stack: str, count: int, factors: Entries, transposed: bool
    ) -> Entries:
        rank, scale = self.settings.rank(f"{module}.{stack}"), self.settings.scale(f"{module}.{stack}")
        is_grouped, merged = self.settings.groups_by_expert(stack), {}
        for expert, (index, kind) in itertools.product(range(count), enumerate(STACKS[stack])):
            name = _matrix_name(entries, f"{module}.{expert}.{kind}", factors["A"])
            height = entries[name].shape[0]
            rows, in_a = slice(index * height, (index + 1) * height), slice(expert * rank, (expert + 1) * rank)
            in_b = in_a if is_grouped else slice(expert, None, count)
            if transposed:
                left, right = Factor(factors["A"], in_a, rows, True), Factor(factors["B"], ALL, in_b, True)
            else:
                left, right = Factor(factors["B"], rows, in_b), Factor(factors["A"], in_a)
            merged[name] = with_product(entries[name], left, right, scale)
        return merged

    def _with_tokens(self, entries: Entries, tied: bool) -> Entries:
        """Despite their name in the file, these rows take the place of the base's."""
        trained = {
            _matrix_name(entries, module, rows): (self.settings.tokens(module), rows)
            for module, rows in self._rows.items()
        }
        # A tied head takes the embedding's rows, unless it was given others.
        if tied and EMBEDDING in trained and HEAD in entries and not (HEAD in trained and trained[HEAD][0]):
            trained[HEAD] = trained[EMBEDDING]
        for name, (indices, rows) in trained.items():
            height, columns = entries[name].shape
            if rows.shape != (len(indices), columns) or max(indices, default=height) >= height:
                self.settings.saved.refuse(
                    "trainable_token_indices",
                    f"that does not fit {rows.key}, of shape {list(rows.shape)}, and a table of {height} rows; "
                    "if the vocabulary grew, save the adapter again with save_embedding_layers=True",
                )
        return {name: with_rows(entries[name], *trained[name]) for name in trained}


def _inside_model(path: str) -> str:
    return re.sub(r"^(model\.|language_model\.)*", "", path)


def _matrix_name(entries: Entries, module: str, cause: Header) -> str:
    if (name := _inside_model(module) + ".weight") not in entries:
        raise _unused(cause)
    if len(entries[name].shape) != 2:
        raise InputError(f"{cause.file}: {module} is not a matrix, and only those can be adapted; merge it with peft")
    return name


def _first(factors: Entries) -> Header:
    return next(iter(factors.values()))


def _shapes(factors: Entries) -> dict[str, tuple[int, ...]]:
    return {name: header.shape for name, header in factors.items()}


def _misfit(module: str, factors: Entries, expected: object) -> InputError:
    return InputError(
        f"{_first(factors).file}: {module} has the factors {_shapes(factors)}, but {ADAPTER_CONFIG} and the base "
        f"model call for {expected}; is this the adapter's own base?"
    )


def _unused(header: Header) -> InputError:
    return InputError(f"{header.file}: {header.key} fits no weight of the base's text model, so it would be lost")
