# The lab holds all the quota. A job that selects no accelerator takes the first flavor that it fits.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata:
  name: lab
spec:
  quota:
    - {flavor: h100, nominal: {nvidia.com/gpu: 128}}
    - {flavor: a100, nominal: {nvidia.com/gpu: 64}}
    - {flavor: l4, nominal: {nvidia.com/gpu: 32}}
  minRuntime: 4h
  maxMinRuntime: 8h
  notice: 2m
  reserveGpus: 4
---
# Programmes: shares of the lab.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: language}
spec: {parent: lab, budget: 50%}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: perception}
spec: {parent: lab, budget: 25%}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: science}
spec: {parent: lab, budget: 20%}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: students}
spec: {parent: lab, budget: 5%}
---
# Projects: shares of their programme. Weights divide what the percentages leave.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: pretraining}
spec: {parent: language, budget: 70%}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: post-training}
spec: {parent: language, budget: 2}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: evaluation}
spec: {parent: language, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: video}
spec: {parent: perception, budget: 60%}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: robotics}
spec: {parent: perception, budget: 40%}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: proteins}
spec: {parent: science, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: climate}
spec: {parent: science, budget: 1}
