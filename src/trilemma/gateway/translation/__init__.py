"""OpenAI's chat API, served by back ends that speak another."""
