"""`foxfire chat`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from foxfire_server.cli.common import print_json, printable
from foxfire_server.cli.texts import model_options, open_model, read_stdin

if TYPE_CHECKING:
    from foxfire.text import Completion


@click.command("chat")
@model_options
@click.argument("message", required=False)
@click.option("--system", help="The system message.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--max-tokens", type=click.IntRange(1), default=256, help="The most tokens of an answer.")
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="0 always takes the likeliest token.")
@click.option("--top-p", type=click.FloatRange(0, 1), default=1.0, help="Sample from this much of the probability.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, help="End an answer before this text. Repeatable.")
def command(message: str | None, system: str | None, raw: bool, as_json: bool, **options: Any) -> None:
    """Talk to a language model.

    MODEL is a file or folder with a tokenizer.json, or hf://OWNER/REPO. Without MESSAGE, it holds a conversation in
    the terminal until Ctrl-D, or takes all of standard input as one message.
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, so it cannot go with --raw")
    arguments = {name: options.pop(name) for name in ("model", "devices", "threads")}
    messages = [] if system is None else [{"role": "system", "content": system}]
    with open_model(**arguments) as model:
        for said in _what_the_user_says() if message is None else [message]:
            messages.append({"role": "user", "content": said})
            completion = model.complete(said, **options) if raw else model.chat(messages, **options)
            _show(completion, as_json)
            messages.append({"role": "assistant", "content": completion.text})


def _what_the_user_says() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield read_stdin().rstrip("\r\n")
        return
    while True:
        try:
            yield click.prompt("", prompt_suffix="> ", err=True)
        except click.Abort:
            return


def _show(completion: "Completion", as_json: bool) -> None:
    if as_json:
        names = ("text", "finish_reason", "prompt_tokens", "completion_tokens")
        print_json({name: getattr(completion, name) for name in names})
        return
    for piece in completion:
        # What a model writes must not drive the terminal. Joiners and the like are no danger, and shape emoji.
        click.echo("".join(c if c in "\n\t" or c > "\x9f" else printable(c) for c in piece), nl=False)
    click.echo()
    if completion.finish_reason == "length":
        click.echo(f"The answer was cut off after {completion.completion_tokens} tokens; see --max-tokens.", err=True)
