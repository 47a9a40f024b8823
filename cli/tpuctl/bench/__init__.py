"""Loading a server that speaks OpenAI's API, and measuring its speed and its accuracy."""
