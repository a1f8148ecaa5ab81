"""The installed AXLearn: the state and the train step of one of its trainer configs."""
