"""The trainer that all training commands share."""
