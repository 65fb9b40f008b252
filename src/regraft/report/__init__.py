"""Tables and self-contained pages, made from result objects."""
