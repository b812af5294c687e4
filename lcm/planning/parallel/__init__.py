"""Training on several devices: a plan, its time and memory, and the search for the best one."""
