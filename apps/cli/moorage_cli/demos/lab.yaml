# The made-up lab of `moorage demo --keep`.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: h100}
spec:
  nodeLabels: {cloud.google.com/gce-topology-block: b0}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: a100}
spec:
  nodeLabels: {cloud.google.com/gce-topology-block: b1}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: lab}
spec:
  quota:
    - {flavor: h100, nominal: {nvidia.com/gpu: 400}}
    - {flavor: a100, nominal: {nvidia.com/gpu: 400}}
  minRuntime: 4h
  notice: 2s
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: language}, spec: {parent: lab, budget: 45%}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: pretraining}, spec: {parent: language, budget: 70%}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: post-training}, spec: {parent: language, budget: 2}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: evaluation}, spec: {parent: language, budget: 1}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: perception}, spec: {parent: lab, budget: 25%}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: video}, spec: {parent: perception, budget: 60%}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: robotics}, spec: {parent: perception, budget: 40%}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: science}, spec: {parent: lab, budget: 20%}}
---
{apiVersion: moorage.dev/v1alpha1, kind: Queue, metadata: {name: students}, spec: {parent: lab, budget: 10%}}
