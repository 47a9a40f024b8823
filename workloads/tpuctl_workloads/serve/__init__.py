"""The engine behind OpenAI's HTTP API, and a chat page."""
