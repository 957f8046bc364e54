"""Simulates a deployment under a load, on a virtual clock. A fixed fleet is a deployment of one pool.

Start with `simulation.simulate`, which turns a `spec.DeploymentSpec` and a demand into request records.
`deployment.py` moves each request through the tiers, the gateway's own admission control and the pools of `pools.py`.
`scenario.py` joins a simulation to its targets, and `rating.py` measures what one replica can hold.
"""
