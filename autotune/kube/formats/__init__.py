"""What teams keep in git for Kubernetes: Kustomize folders, Helm values and KServe's objects.

Each is rendered into plain workloads, which `spec.deployed` reads. To change one, `changes` proposes edits of the
user's own file, and `export.rewrite` keeps an edit only if the file then renders as it should.
"""
