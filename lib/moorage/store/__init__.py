"""What admission and the hub both keep and decide: workloads, configuration, the queue tree and rights. No I/O."""
