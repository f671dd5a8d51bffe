"""The places from which llama-server gets its flags: commands, variables and files."""
