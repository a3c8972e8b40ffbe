"""From a schedule to an execution plan.

1. `staging` gives every value a place and a stage, and joins neighbouring chunks into runs.
2. `lane` spells the stages out as the operations of one lane: a chain of blocks on each rank.
3. `replication` cuts each chunk into slices and gives every slice a lane of its own.
"""
