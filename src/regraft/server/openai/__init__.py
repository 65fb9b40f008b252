"""The routes that follow OpenAI's API: models, completions and chat completions."""
