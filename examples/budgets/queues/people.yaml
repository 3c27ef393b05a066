# Written by generate.py.
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-001}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-002}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-003}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-004}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-005}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-006}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-007}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-008}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-009}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-010}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-011}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-012}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-013}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-014}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-015}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-016}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-017}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-018}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-019}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-020}
spec: {parent: pretraining, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-021}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-022}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-023}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-024}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-025}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-026}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-027}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-028}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-029}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-030}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-031}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-032}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-033}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-034}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-035}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-036}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-037}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-038}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-039}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-040}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-041}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-042}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-043}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-044}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-045}
spec: {parent: post-training, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-046}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-047}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-048}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-049}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-050}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-051}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-052}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-053}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-054}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-055}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-056}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-057}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-058}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-059}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-060}
spec: {parent: evaluation, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-061}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-062}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-063}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-064}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-065}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-066}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-067}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-068}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-069}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-070}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-071}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-072}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-073}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-074}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-075}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-076}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-077}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-078}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-079}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-080}
spec: {parent: video, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-081}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-082}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-083}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-084}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-085}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-086}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-087}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-088}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-089}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-090}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-091}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-092}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-093}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-094}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-095}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-096}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-097}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-098}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-099}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-100}
spec: {parent: robotics, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-101}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-102}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-103}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-104}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-105}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-106}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-107}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-108}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-109}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-110}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-111}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-112}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-113}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-114}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-115}
spec: {parent: proteins, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-116}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-117}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-118}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-119}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-120}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-121}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-122}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-123}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-124}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-125}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-126}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-127}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-128}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-129}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-130}
spec: {parent: climate, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-131}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-132}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-133}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-134}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-135}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-136}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-137}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-138}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-139}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-140}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-141}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-142}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-143}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-144}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-145}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-146}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-147}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-148}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-149}
spec: {parent: students, budget: 1}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: user-150}
spec: {parent: students, budget: 1}
