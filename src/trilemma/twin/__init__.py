"""The twin: a model of one replica of an LLM server, which is fitted to measurements and then simulated.

- `settings` defines a twin, and the settings of `fit` and `sim`.
- `engine` is the replica's scheduler, and runs a fleet of replicas on a virtual clock. `demand` sends them a load.
- `server` runs the same scheduler in real time, behind OpenAI's API.
- `fitting` makes a twin. It reads load levels from runs (`levels`) and from summary tables (`level_tables`), and
  `calibration` finds the times and limits that explain them.
- `fitted` is the file that `fit` writes, and says how far a prediction can trust its twin.
"""
