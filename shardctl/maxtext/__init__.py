"""All that knows MaxText: its configs, its model families and its train step."""
