"""What admission and the hub share: workloads, configuration, the queue tree and authorization. No I/O."""
