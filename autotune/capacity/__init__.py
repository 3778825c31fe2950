"""How much load one replica holds within the latency limits. Pure functions: nothing here starts or sends anything.

steps.py      how long a step of the engine takes, according to the roofline and a few unknown factors
scheduler.py  a simulation of the engine's scheduler, request by request
load.py       the highest load at which a long simulated run keeps the limits
replay.py     fits the factors to real requests, and measures what the simulation still gets wrong
estimate.py   all of that together: a capacity with its error
"""
