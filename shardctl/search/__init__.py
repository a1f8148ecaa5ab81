"""The other launches of one model: its meshes and options, estimated and ranked."""
