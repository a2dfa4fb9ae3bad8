"""Runs texts of any lengths through a model that reads each of them whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from foxfire.cache.sources import ModelSource
from foxfire.dtypes import Array, Value, ValueSpec, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.graph.outline import outline
from foxfire.host.manager import Batching, Network
from foxfire.text.files import CONFIG, TOKENIZER_CONFIG, TRANSFORMER_CONFIG, TextFiles
from foxfire.text.pooling import POOLED_OUTPUT, Pooling
from foxfire.text.tokenizer import UNSTATED_LIMIT, Tokenizer, Tokens

if TYPE_CHECKING:
    from foxfire.graph.function import Function

# Stands in for `Network.run`.
RunCall: TypeAlias = Callable[..., Mapping[str, Value]]

_IDS, _MASK, _TYPES, _POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
_SKIPPED = "foxfire.skipped_tokens"
_CACHE = "past_key_values."
# These architectures number their positions from after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
_GROUP_TOKENS = 4096  # So that a large request takes turns with the others.
_SHORTEST_IN_GROUP = 0.75  # Of its longest text.
_LONG_TEXT = 512


class Encoder:
    """Its owner compiles `model` and gives it the network. `limit` counts a text's special tokens too."""

    _network: Network
    _max_rows: int

    def __init__(self, model: ModelSource, files: TextFiles) -> None:
        self.model: ModelSource | None = model
        function = model.fact(outline)
        self.outputs = function.outputs
        self._inputs = {spec.name: spec for spec in function.inputs if spec.required}
        _check_inputs(self._inputs)
        config = files.settings(CONFIG)
        self._padding_id = max(config.typed("pad_token_id", int) or 0, 0)
        self._first_position = self._padding_id + 1 if config.get("model_type") in _OFFSET_POSITIONS else 0
        rows, length = self._inputs[_IDS].shape or (None, None)
        self._fixed_rows = rows if isinstance(rows, int) else 0
        self._fixed_length = length if isinstance(length, int) else 0
        positions = config.size("max_position_embeddings") or config.size("n_positions")
        stated = files.settings(TRANSFORMER_CONFIG).size("max_seq_length")
        stated = stated or files.settings(TOKENIZER_CONFIG).size("model_max_length")
        limits = (stated, positions and positions - self._first_position, self._fixed_length)
        self.limit: int = min(filter(None, limits), default=UNSTATED_LIMIT)
        self.tokenizer = Tokenizer(files)
        self.vocabulary_size = config.size("vocab_size") or self.tokenizer.vocabulary_size

    def add_pooling(self, output: str, pooling: Pooling) -> str:
        """Have the graph pool an output, and give the result's name."""
        assert self.model is not None
        mask, skip = _MASK if _MASK in self._inputs else None, None if pooling.includes_prompt else _SKIPPED
        self.model = self.model.then(_with_pooling, output, mask, pooling.modes, skip)
        return POOLED_OUTPUT

    def attach(self, network: Network, max_rows: int = Batching.max_batch_size) -> None:
        """Other users of the network still see the model as it was written."""
        network.hide(POOLED_OUTPUT, _SKIPPED)
        self._network, self.model = network, None
        # Where rows are not independent, as with dynamic quantization, a text's answer would depend on its company.
        self._max_rows = max_rows if network.report.batchable and not self._fixed_rows else 1

    def run(self, texts: Sequence[Tokens], output: str, run_call: RunCall | None, skipped: int = 0) -> list[Array]:
        """Each text's row of the output. The pooling leaves out `skipped` tokens at the start of each."""
        found: dict[int, Array] = {}
        for group in self._groups([len(text.ids) for text in texts], output):
            feed = self._feed([texts[index] for index in group])
            if skipped:
                feed[_SKIPPED] = np.array(skipped, np.float32)
            rows = np.asarray((run_call or self._network.run)(feed, [output], ragged=True)[output])
            if rows.shape[:1] != feed[_IDS].shape[:1]:
                message = f"output {output!r} has shape {list(rows.shape)}, and not one row for each text"
                raise FoxfireError(Status.MISMATCHING_SHAPE, message)
            found.update(zip(group, rows.astype(np.float32, copy=False), strict=False))
        return [found[index] for index in range(len(texts))]

    def _groups(self, lengths: Sequence[int], output: str) -> Iterator[list[int]]:
        """The indices of the texts for each run, the longest first. Unless padding is free, their lengths are close."""
        is_padding_free = output in self._network.report.unpadded_outputs
        group: list[int] = []
        tokens = 0
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            is_full = len(group) == self._max_rows or tokens + lengths[index] > _GROUP_TOKENS
            if group and (is_full or lengths[index] < self._shortest_beside(lengths[group[0]], is_padding_free)):
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += lengths[index]
        if group:
            yield group

    def _shortest_beside(self, longest: int, is_padding_free: bool) -> float:
        if _MASK not in self._inputs:
            return longest
        if not is_padding_free:
            return longest * _SHORTEST_IN_GROUP
        # The model's own mask may still take [texts, longest, longest].
        return longest / 2 if longest > _LONG_TEXT else 0

    def _feed(self, texts: Sequence[Tokens]) -> dict[str, Array]:
        texts = [*texts] * (self._fixed_rows or 1)
        shape = len(texts), self._fixed_length or len(texts[0].ids)
        ids, types, mask = np.full(shape, self._padding_id), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for row, text in enumerate(texts):
            length = len(text.ids)
            ids[row, :length], types[row, :length], mask[row, :length] = text.ids, text.types, 1
        arrays = {_IDS: ids, _MASK: mask, _TYPES: types}
        if _POSITIONS in self._inputs:
            arrays[_POSITIONS] = np.tile(np.arange(shape[1]) + self._first_position, (shape[0], 1))
        return {
            name: (arrays[name] if name in arrays else _empty_cache(spec, shape[0])).astype(_dtype(spec), copy=False)
            for name, spec in self._inputs.items()
        }


def _check_inputs(inputs: Mapping[str, ValueSpec]) -> None:
    others = [name for name in inputs if name not in (_IDS, _MASK, _TYPES, _POSITIONS) and not name.startswith(_CACHE)]
    if others or _IDS not in inputs:
        message = f"text gives {_IDS}, {_MASK}, {_TYPES} and {_POSITIONS}, but the model takes {', '.join(inputs)}"
        raise FoxfireError(Status.INVALID_MODEL, message)
    shape = inputs[_IDS].shape
    if shape is not None and len(shape) != 2:
        raise FoxfireError(Status.INVALID_MODEL, f"{_IDS} must have the shape [texts, tokens], but has {shape}")
    if shape is not None and isinstance(shape[1], int) and _MASK not in inputs:
        raise FoxfireError(Status.INVALID_MODEL, f"the model takes exactly {shape[1]} tokens, and has no {_MASK}")


def _empty_cache(spec: ValueSpec, rows: int) -> Array:
    """An embedder that was made from a language model may still have its inputs for earlier tokens."""
    return np.zeros([rows, *(size if isinstance(size, int) else 0 for size in (spec.shape or [])[1:])])


def _dtype(spec: ValueSpec) -> np.dtype:
    return numpy_type(spec.declared.code)


def _with_pooling(function: Function, *arguments: Any) -> Function:
    with importing():
        from foxfire.text.pooled_graph import with_pooling
    return with_pooling(function, *arguments)
