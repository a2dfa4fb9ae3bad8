"""Generates tokens with a decoder-only model: token ids in, a stream of token ids out.

A `Decoder` turns each generation into runs of the host: one for each chunk of its prompt, and then one for each token.
The host's queue joins the runs that are waiting, so a batch forms anew at every step. The keys and values of earlier
tokens are kept in shared pages (`paged`) if the model can be rewritten for that, and else in its own state (`carried`).
"""

from foxfire.text.decoding.decoder import Decoder, is_decoder
from foxfire.text.decoding.generation import Generation
from foxfire.text.decoding.sampling import Sampling

__all__ = ["Decoder", "Generation", "Sampling", "is_decoder"]
