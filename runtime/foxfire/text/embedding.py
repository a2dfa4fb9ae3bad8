"""One vector for each text, as sentence-transformers defines it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from foxfire.dtypes import Array, ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.text.encoder import Encoder, RunCall
from foxfire.text.files import CONFIG, MODULES, PROMPTS_CONFIG, TRANSFORMER_CONFIG, USUAL_POOLING, TextFiles, bad_file
from foxfire.text.modules import VectorMap, normalized, read_step
from foxfire.text.pooling import POOLINGS, Pooling
from foxfire.text.tokenizer import Tokens, checked_ids, too_long

_WHOLE_PIPELINE = "sentence_embedding"  # The output of a graph that was exported with all of its modules.
_TOKEN_VECTORS = ("last_hidden_state", "token_embeddings")


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int


class Embedder:
    """`pooling` and `normalize` overrule the model's files."""

    task = "embeddings"

    def __init__(self, encoder: Encoder, files: TextFiles, pooling: str | None, normalize: bool | None) -> None:
        self.encoder, self.limit = encoder, encoder.limit
        self._frame = encoder.tokenizer.single
        output, method = _choose_output(encoder.outputs, files, pooling)
        self._steps = _later_steps(files, output if method is None else None, normalize)
        self._output = output if method is None else encoder.add_pooling(output, method)
        self._skips_prompt = method is not None and not method.includes_prompt
        self._lowers = bool(files.settings(TRANSFORMER_CONFIG).typed("do_lower_case", bool))
        config = files.settings(PROMPTS_CONFIG)
        prompts = config.inner("prompts")
        self._prompts = {name: prompts.typed(name, str) or "" for name in prompts}
        self._default_prompt = config.typed("default_prompt_name", str)
        if self._default_prompt not in (None, *prompts):
            raise bad_file(config.name, f"default_prompt_name {self._default_prompt!r} is not among its prompts")
        self._kept_dimensions = config.size("truncate_dim")

    @cached_property
    def dimensions(self) -> int:
        """Found by embedding one token, since a graph need not declare it."""
        return self.embed([[0]]).vectors.shape[1]

    def embed(
        self,
        texts: Sequence[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        run_call: RunCall | None = None,
    ) -> Embeddings:
        """Token ids are taken as they are, with no prompt and no special tokens added."""
        if not len(texts):
            raise FoxfireError(Status.INVALID_VALUE, "there is no text to embed")
        prompt = self._prompt(prompt_name)
        if not all(isinstance(text, str) for text in texts):
            if prompt_name is not None or any(isinstance(text, str) for text in texts):
                raise FoxfireError(Status.INVALID_VALUE, "token ids cannot go with strings, or with prompt_name")
            prompt = ""
        encoded = [self._encode(text, prompt, truncate, f"input {index}") for index, text in enumerate(texts)]
        skipped = 0
        if prompt and self._skips_prompt:
            skipped = len(self._frame.opening) + len(self._tokenize(prompt, "the prompt"))
            if any(len(each.ids) <= skipped for each in encoded):
                raise FoxfireError(Status.INVALID_VALUE, "an input has no tokens after the prompt")
        vectors = np.stack(self.encoder.run(encoded, self._output, run_call, skipped))
        if vectors.ndim != 2:
            message = f"output {self._output!r} gives a text the shape {list(vectors.shape[1:])}, and not one vector"
            raise FoxfireError(Status.MISMATCHING_SHAPE, message)
        for step in self._steps:
            vectors = step(vectors)
        vectors = np.ascontiguousarray(vectors[:, : self._kept_dimensions], np.float32)
        return Embeddings(vectors, sum(len(each.ids) for each in encoded))

    def _prompt(self, name: str | None) -> str:
        name = self._default_prompt if name is None else name
        if name is not None and name not in self._prompts:
            known = ", ".join(map(repr, self._prompts)) or "none"
            raise FoxfireError(Status.INVALID_VALUE, f"prompt_name {name!r:.80} is unknown; the model has {known}")
        return "" if name is None else self._prompts[name]

    def _tokenize(self, text: str, place: str) -> list[int]:
        return self.encoder.tokenizer.encode(text.lower() if self._lowers else text, self.limit, place)

    def _encode(self, text: str | Sequence[int], prompt: str, truncate: bool, place: str) -> Tokens:
        if isinstance(text, str):
            tokens = self._frame.around(self._tokenize(prompt + text, place))
        elif isinstance(text, list | tuple | np.ndarray):
            tokens = Tokens(list(text), [0] * len(text))
        else:
            raise FoxfireError(Status.INVALID_VALUE, f"{place} must be a string or token ids, got {text!r:.40}")
        if len(tokens.ids) > self.limit:
            if not truncate:
                raise too_long(place, self.limit)
            closing = self._frame.closing
            closing = closing if closing and tokens.ids[-len(closing) :] == closing else []
            kept = self.limit - len(closing)
            tokens = Tokens(tokens.ids[:kept] + closing, tokens.types[: self.limit])
        if not tokens.ids:
            raise FoxfireError(Status.INVALID_VALUE, f"{place} is empty")
        if isinstance(text, str):
            return tokens
        return Tokens(checked_ids(tokens.ids, self.encoder.vocabulary_size, place), tokens.types)


def _choose_output(outputs: Sequence[ValueSpec], files: TextFiles, mode: str | None) -> tuple[str, Pooling | None]:
    """The output to read, and how to pool it unless the graph has."""
    ranks = {spec.name: len(spec.shape or ()) for spec in outputs if spec.name != "logits"}
    per_token = [name for name in _TOKEN_VECTORS if ranks.get(name) in (0, 3)]
    per_token = per_token or [name for name in ranks if ranks[name] == 3]
    per_text = [name for name in ranks if ranks[name] == 2]
    if mode is None and _WHOLE_PIPELINE in ranks:
        return _WHOLE_PIPELINE, None
    if mode is None and not per_token and len(per_text) == 1:
        return per_text[0], None
    if not per_token or (len(per_token) > 1 and per_token[0] not in _TOKEN_VECTORS):
        wanted = "" if mode else f"{_WHOLE_PIPELINE}, logits with one score for each text, or "
        names = ", ".join(spec.name for spec in outputs[:8])
        message = f"expected the output {wanted}{_TOKEN_VECTORS[0]} to pool, but the model gives {names}"
        raise FoxfireError(Status.INVALID_MODEL, message)
    pooling = Pooling([mode]) if mode else Pooling.read(files)
    if pooling is None:
        original = files.settings(CONFIG).get("_name_or_path") or "the original model"
        message = (
            f"its files do not say how to pool: copy {MODULES} and {USUAL_POOLING}/{CONFIG} from {original!s:.100}, "
            f"or give the option pooling ({', '.join(POOLINGS)})"
        )
        raise FoxfireError(Status.INVALID_MODEL, message)
    return per_token[0], pooling


def _later_steps(files: TextFiles, pooled_output: str | None, normalize: bool | None) -> list[VectorMap]:
    """What follows the pooling. `pooled_output` is the output's name if the graph has pooled it."""
    modules = [(kind, folder) for kind, folder in files.modules() or () if kind not in ("Transformer", "Pooling")]
    ends_normalized = bool(modules) and modules[-1][0] == "Normalize"
    if ends_normalized:
        modules.pop()
    if pooled_output == _WHOLE_PIPELINE:
        modules = []
    if pooled_output and modules:
        cause = f"output {pooled_output!r} may or may not include its {modules[0][0]} module"
        raise bad_file(MODULES, f"{cause}; if it does, name it {_WHOLE_PIPELINE}")
    steps = [read_step(files, kind, folder) for kind, folder in modules]
    return [*steps, normalized] if (ends_normalized if normalize is None else normalize) else steps
