"""The gateway: the OpenAI API in front of a model's pipelines of workers.

A request goes down through the layers, each of which imports only those after it: `api` takes it in, `dialects`
translates it, `processing` turns it into sequences, and `engine` schedules their steps on the workers. Tokens come
back up through `processing`, which makes deltas of them, and `dialects`, which makes the reply.
"""
