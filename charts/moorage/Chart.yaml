apiVersion: v2
name: moorage
description: A scheduler for shared GPU fleets
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
