"""vLLM's own API server, tokenizer, scheduler and metrics, over a worker that sleeps in place of a GPU.

`launch.py` starts it. `sleeping_worker.py` and `replay.py` run inside vLLM's environment, without Trilemma.
"""
