"""Every kind of MODEL becomes arrays, rules and a mesh. `sources.load` picks the reader."""
