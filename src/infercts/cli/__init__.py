"""The `infercts` command, with one module for each subcommand."""

# These start without Typer, whose import would outlast their work.
MEMORY_COMMANDS = {
    "estimate": "Show what a llama-server launch allocates.",
    "plan": "Print llama-server commands that fit a card.",
    "explain": "Say why a launch ran out of memory, and what cures it.",
    "ingest": "Turn a llama.cpp log into a fixture.",
    "record": "Launch llama-server, and keep its log as a fixture.",
}
