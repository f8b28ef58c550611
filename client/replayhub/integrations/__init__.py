"""Adapters for other libraries. Each module imports its library, so none is imported here.

| Module | What it does |
|---|---|
| `replayhub.integrations.gymnasium` | Stores an environment's transitions as you step it |
| `replayhub.integrations.pettingzoo` | Stores each agent's transitions as you step them |
| `replayhub.integrations.ray` | Starts shards on a Ray cluster |
| `replayhub.integrations.sb3` | Keeps a Stable-Baselines3 model's replay buffer on a server |
| `replayhub.integrations.torch` | Reads a buffer through a PyTorch `DataLoader` |
| `replayhub.integrations.torchrl` | Stores and samples TorchRL's TensorDicts |
"""
