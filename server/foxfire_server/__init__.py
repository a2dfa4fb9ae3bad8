"""The Foxfire server and command line. Private: use the `foxfire` command."""
