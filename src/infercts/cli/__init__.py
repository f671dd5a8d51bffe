"""The `infercts` command. Its start-up imports neither torch nor Triton."""
