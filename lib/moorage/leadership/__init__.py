"""Leader election for admission and the hub, with the leader's commits and the standby's proxy."""
