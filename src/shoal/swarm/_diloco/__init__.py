"""Low-communication training for the recipes: DiLoCo (Douillard et al., 2023), with no fixed set of peers.

A run's driver has a `Peer`, which holds the swarm's state and deals with other peers. Its workers run a `SwarmLoop`.
"""
