"""The OpenAI API in front of a pipeline of workers."""
