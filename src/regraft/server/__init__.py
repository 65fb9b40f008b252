"""An HTTP server with OpenAI's API for proxy-tuned models, and a route for classifiers."""
