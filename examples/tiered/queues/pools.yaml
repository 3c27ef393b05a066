# Its members lend each other the quota that they are not using.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Cohort
metadata:
  name: fleet
---
# A guarantee that all teams share, for work on one node.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: shared-single
spec:
  parent: Cohort/fleet
  quota:
    - flavor: reserved
      nominal: {nvidia.com/gpu: 16}
      borrowingLimit: {nvidia.com/gpu: 0}
  preemption:
    reclaim: Any
---
# The same for work on several nodes, so that small jobs cannot use up its quota.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: shared-multi
spec:
  parent: Cohort/fleet
  quota:
    - flavor: reserved
      nominal: {nvidia.com/gpu: 32}
      borrowingLimit: {nvidia.com/gpu: 0}
  preemption:
    reclaim: Any
---
# Idle reserved GPUs first, as they are already paid for, and then spot.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: preemptible
spec:
  parent: Cohort/fleet
  quota:
    - flavor: reserved
      nominal: {nvidia.com/gpu: 0}
    - flavor: spot
      nominal: {nvidia.com/gpu: 32}
  preemption:
    within: LowerPriority
    reclaim: LowerPriority
    whileBorrowing: true
---
# These three share its quota. Each is counted, and can be stopped, on its own.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: preemptible-high
spec:
  parent: preemptible
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: preemptible-normal
spec:
  parent: preemptible
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: preemptible-low
spec:
  parent: preemptible
---
# It owns nothing and evicts nobody.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: best-effort
spec:
  parent: Cohort/fleet
  quota:
    - flavor: reserved
      nominal: {nvidia.com/gpu: 0}
    - flavor: spot
      nominal: {nvidia.com/gpu: 0}
---
# Outside the cohort, so that nothing borrows it.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: on-demand
spec:
  quota:
    - flavor: flex-start
      nominal: {nvidia.com/gpu: 32}
