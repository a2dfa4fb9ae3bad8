"""How well each document answers a query, as a sentence-transformers CrossEncoder scores it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foxfire.dtypes import Array, ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.text.encoder import Encoder, RunCall
from foxfire.text.files import CONFIG, PROMPTS_CONFIG, TextFiles
from foxfire.text.modules import activation
from foxfire.text.tokenizer import too_long


class Ranked(NamedTuple):
    """`index` is the document's place in the list that was given."""

    index: int  # type: ignore[assignment]
    relevance_score: float


class Ranking(NamedTuple):
    results: list[Ranked]
    tokens: int


def score_output(outputs: Sequence[ValueSpec]) -> ValueSpec | None:
    """The output that makes a model a classifier of whole texts, if it has one."""
    for spec in outputs:
        shape = spec.shape
        if spec.name == "logits" and len(shape or ()) < 3:
            return spec
        if len(outputs) == 1 and shape is not None and shape[1:] in ([], [1]):
            return spec
    return None


class Reranker:
    task = "rerank"

    def __init__(self, encoder: Encoder, files: TextFiles, output: ValueSpec) -> None:
        self.encoder, self._output, self.limit = encoder, output.name, encoder.limit
        self._frame = encoder.tokenizer.pair
        for labels in (output.shape or [])[1:]:
            if isinstance(labels, int):
                self._check_labels(labels)
        config = files.settings(CONFIG)
        name = (
            files.settings(PROMPTS_CONFIG).typed("activation_fn", str)
            or config.inner("sentence_transformers").typed("activation_fn", str)
            or config.typed("sbert_ce_default_activation_function", str)
        )
        self._activate = activation(name or "Sigmoid", CONFIG)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
        run_call: RunCall | None = None,
    ) -> Ranking:
        """The best first. Of equal scores, the earlier document comes first."""
        if top_n is not None and not (isinstance(top_n, int | np.integer) and top_n > 0):
            raise FoxfireError(Status.INVALID_VALUE, f"top_n must be a whole number from 1, got {top_n!r:.40}")
        encode, room = self.encoder.tokenizer.encode, self.limit - self._frame.size
        query_ids, pairs = encode(query, self.limit, "the query"), []
        for index, document in enumerate(documents):
            ids = encode(document, self.limit, f"document {index}")
            if len(query_ids) + len(ids) > room and not truncate:
                raise too_long(f"the query with document {index}", self.limit)
            pairs.append(self._frame.around(*_cut_longest_first(query_ids, ids, room)))
        logits: Array = np.zeros(len(pairs), np.float32)
        for index, row in enumerate(self.encoder.run(pairs, self._output, run_call)):
            self._check_labels(row.size)
            logits[index] = row.item()
        scores = self._activate(logits)
        # By logit, since a sigmoid rounds the best ones to the same score.
        order = np.argsort(-logits, kind="stable")[:top_n].tolist()
        return Ranking([Ranked(index, float(scores[index])) for index in order], sum(len(pair.ids) for pair in pairs))

    def _check_labels(self, count: int) -> None:
        if count != 1:
            message = f"output {self._output!r} has {count} scores for each text, where a reranker has one"
            raise FoxfireError(Status.INVALID_MODEL, message)


def _cut_longest_first(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one has the rest."""
    shorter = min(len(query), len(document), room // 2)
    if len(query) > len(document):
        return query[: room - shorter], document[:shorter]
    return query[:shorter], document[: room - shorter]
