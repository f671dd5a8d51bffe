"""Worker processes, and the cards and hosts that they run on."""
