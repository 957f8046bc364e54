"""Capacity planning: predicts how a deployment serves a load, and searches for the deployment that meets the SLO.

Everything rests on one simulator, which runs on a virtual clock. A fixed fleet is a deployment of one pool.

- `simulation.py` turns a `spec.DeploymentSpec` and a load into request records. Start there.
- `deployment.py` moves each request through the tiers, the gateway's own admission control and the `pools.py`.
- `trials.py` has the quick simulations that rate a replica and screen a plan.

From the user's `settings.py`, `layout.py` reads the pools and tiers, and `builder.py` makes the spec. Then:

- `prediction.py` is `trilemma predict`, with the ways to check a prediction.
- `sizing.py` is the one rule that counts replicas.
- `size.py` is `trilemma size`.
- `frontier.py` is `trilemma frontier`, which searches the plans of `candidates.py`.
- `autoscalers.py` exports a plan's scaling policy.
"""
