"""The fleet as arrays, with the indexes that make a search quick.

A node's id is its index in the Fleet, and its position is its index in one Tree. `at` is an array of positions.
`left` is what nodes have left of each resource. `room` is how many pods of one pod set a node or domain takes.
"""
