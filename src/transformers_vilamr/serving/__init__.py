"""`vilamr serve`: an OpenAI-compatible server for one machine, and its web page."""
