"""`foxfire embed`."""

from typing import Any

import click

from foxfire_server.cli.common import print_json, print_table
from foxfire_server.cli.texts import lines_of_stdin, model_options, open_model, truncate_option

_NUMBERS_SHOWN = 4


@click.command("embed")
@model_options
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option("--pooling", help="Overrule the model's files: mean, cls, max, lasttoken and others.")
@click.option("--normalize", type=bool, help="Overrule them: true scales each vector to length 1.")
@click.option("--prompt-name", help="Put one of the model's own prompts, such as query, before each text.")
@truncate_option
def command(texts: tuple[str, ...], prompt_name: str | None, truncate: bool, as_json: bool, **model: Any) -> None:
    """Embed texts with a text model.

    MODEL is a file or folder with a tokenizer.json, or hf://OWNER/REPO. Without TEXT, it reads lines from standard
    input. The table shows the start of each vector, and --json gives them whole.
    """
    import numpy as np

    given = list(texts) or lines_of_stdin("the texts")
    with open_model(**model) as embedder:
        vectors = embedder.embed(given, prompt_name=prompt_name, truncate=truncate)
    if as_json:
        print_json({"embeddings": vectors.tolist()})
        return
    lengths = np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)
    cosines = vectors @ vectors[0] / (lengths * lengths[0])
    starts = [" ".join(f"{number:7.4f}" for number in vector[:_NUMBERS_SHOWN]) for vector in vectors]
    rows = [(f"{start} ...", f"{cosine:.4f}", text) for start, cosine, text in zip(starts, cosines, given, strict=True)]
    print_table([f"Vector of {vectors.shape[1]}", "Cosine with the first", "Text"], rows)
