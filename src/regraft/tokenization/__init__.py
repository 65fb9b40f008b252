"""Chat templates, incremental detokenization and vocabulary alignment."""
