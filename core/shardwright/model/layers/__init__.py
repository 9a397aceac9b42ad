"""The kinds of mixer and feed-forward block that a layer can have, a file for each.

A kind says here which weights it needs, how much memory it takes and how a tensor-parallel group splits it. Its graph
is in the file of the same name in `shardwright_worker.layers`, whose `registry` pairs the two.
"""
