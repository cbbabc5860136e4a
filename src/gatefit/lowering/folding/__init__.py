"""Time-multiplexed hardware. Each tensor element is assigned a lane of logic and a schedule cycle.

A schedule cycle is a clock cycle in which the design is not stalled by a late beat. Schedule cycles count
from an event's first beat and exclude logic delays, which pipelining adds later. The schedule is static.
"""
