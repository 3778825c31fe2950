"""Kubernetes: studies that run in a cluster, and the files that deploy an engine there."""
