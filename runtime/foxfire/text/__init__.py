"""Embeddings, reranking, completions and chat. Reading a tokenizer needs the extra `text`."""

from foxfire.text.generating import Completion
from foxfire.text.model import TextModel
from foxfire.text.reranking import Ranked

__all__ = ["Completion", "Ranked", "TextModel"]
