from foxfire_server.cli import main

main(prog_name="foxfire")
