"""`run` and `resume`: scheduling seeds on cores, devices and machines, with checkpoints."""
