"""`foxfire rerank`."""

from typing import Any

import click

from foxfire_server.cli.common import print_json, print_table
from foxfire_server.cli.texts import lines_of_stdin, model_options, open_model, truncate_option


@click.command("rerank")
@model_options
@click.argument("query")
@click.argument("documents", nargs=-1, metavar="[DOCUMENT]...")
@click.option("--top-n", type=click.IntRange(1), help="Show only so many of the best.")
@truncate_option
def command(
    query: str, documents: tuple[str, ...], top_n: int | None, truncate: bool, as_json: bool, **model: Any
) -> None:
    """Order documents by how well they answer a query.

    MODEL is a file or folder with a tokenizer.json, or hf://OWNER/REPO. Without DOCUMENT, it reads lines from
    standard input.
    """
    given = list(documents) or lines_of_stdin("the documents")
    with open_model(**model) as reranker:
        results = reranker.rerank(query, given, top_n=top_n, truncate=truncate)
    if as_json:
        print_json({"results": [each._asdict() for each in results]})
    else:
        print_table(["Score", "Index", "Document"], [(f"{score:.4f}", index, given[index]) for index, score in results])
