apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: h100}
spec:
  nodeLabels: {example.com/pool: h100}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: mi300}
spec:
  nodeLabels: {example.com/pool: mi300}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: mig}
spec:
  nodeLabels: {example.com/pool: mig}
---
# The three lanes below it lend each other what they do not use.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: lab}
spec:
  sharing: Priority
---
# Production work, which gets its quota back at once.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: guaranteed}
spec:
  parent: lab
  preemption: {reclaim: Any}
  quota:
    - {flavor: h100, nominal: {nvidia.com/gpu: 16}}
    - {flavor: mi300, nominal: {amd.com/gpu: 8}}
    - {flavor: mig, nominal: {nvidia.com/mig-1g.10gb: 0}}
---
# It only borrows, and is evicted when an owner returns.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: opportunistic}
spec:
  parent: lab
  quota:
    - {flavor: h100, nominal: {nvidia.com/gpu: 0}}
    - {flavor: mi300, nominal: {amd.com/gpu: 0}}
    - {flavor: mig, nominal: {nvidia.com/mig-1g.10gb: 0}}
---
# The rest of the fleet, shared by GPU time.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec:
  parent: lab
  preemption: {reclaim: Any, within: LowerPriority}
  minRuntime: 4h
  quota:
    - {flavor: h100, nominal: {nvidia.com/gpu: 48}}
    - {flavor: mi300, nominal: {amd.com/gpu: 24}}
    - {flavor: mig, nominal: {nvidia.com/mig-1g.10gb: 112}}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: language}
spec:
  parent: research
  budget: 60%
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  budget: 30%
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: students}
spec:
  parent: research
  budget: 10%
