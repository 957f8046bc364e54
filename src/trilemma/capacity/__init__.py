"""Capacity planning: predicts how a deployment serves a load, and searches for the deployment that meets the SLO.

Everything here rests on one simulator. Start reading at `simulator/simulation.py`.
"""
