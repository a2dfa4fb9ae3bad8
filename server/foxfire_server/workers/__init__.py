"""`foxfire serve --workers N`: several processes that are one server from outside.

The parent (`supervisor`) answers no request. It holds the ports, keeps the workers alive (`crew`), and is where all
that must be the same in each is decided (`models`, `mirrored`) and all that they count is added up (`tally`). Each
worker (`worker`) is a whole server on the same ports, and passes a call on (`passing`) if another owns its state.
"""
