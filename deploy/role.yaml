# What `autotune run --kube` needs, in one namespace:
#   kubectl apply --namespace serving --filename deploy/role.yaml
#   kubectl create rolebinding autotune-you --namespace serving --role autotune --user YOU
# It reads no Secret and changes no existing object. But whoever may create Jobs can mount the namespace's Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: autotune
rules:
  # The study's pods, and why they do not start.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # The progress and the results come back through exec.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  # Ray's token, the name of Ray's head, and the policy that keeps others out. They are deleted with their Job.
  - {apiGroups: [""], resources: [secrets, services], verbs: [create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  # Without create and delete, a study is kept in its pod and not on a claim.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create, delete]}
  # Only for --baseline k8s:KIND/NAME.
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices, llminferenceservices], verbs: [get]}
  - {apiGroups: [serving.kserve.io], resources: [servingruntimes], verbs: [list]}
