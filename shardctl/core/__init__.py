"""Arrays, meshes, rules, topologies and the one resolver."""
