# Tunes what is deployed, every night. This pod needs no GPU: each job gets pods that are made from its baseline.
# Write a nightly.yaml with jobs such as {name: chat, baseline: "k8s:deployment/chat", gpus: 8}, and then:
#   pip wheel --no-deps --wheel-dir nightly-files . && cp nightly.yaml nightly-files
#   kubectl create configmap autotune-nightly --namespace serving --from-file nightly-files
#   kubectl apply --namespace serving --filename deploy/role.yaml --filename deploy/cronjob.yaml
# A Secret named autotune-nightly may hold variables, such as a webhook's address or PIP_INDEX_URL.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: autotune-nightly
spec:
  schedule: "0 1 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A regression exits with 4, and running again would not mend it.
      backoffLimit: 0
      activeDeadlineSeconds: 43200
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: autotune-nightly
          # Time to fetch the night's trials and delete its pods.
          terminationGracePeriodSeconds: 90
          securityContext:
            {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: autotune
              image: python:3.12-slim
              command:
                - sh
                - -c
                - >-
                  python3 -m pip install --quiet --user --no-warn-script-location /files/*.whl
                  && ln -sf /files/* . && exec python3 -m autotune nightly nightly.yaml --kube
              workingDir: /history
              env: [{name: HOME, value: /home/autotune}]
              envFrom: [{secretRef: {name: autotune-nightly, optional: true}}]
              resources:
                requests: {cpu: 100m, memory: 512Mi}
                limits: {cpu: "1", memory: 2Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: files, mountPath: /files}
                - {name: history, mountPath: /history}
                - {name: home, mountPath: /home/autotune}
          volumes:
            - {name: files, configMap: {name: autotune-nightly}}
            - {name: history, persistentVolumeClaim: {claimName: autotune-nightly}}
            - {name: home, emptyDir: {}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: autotune-nightly
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: autotune-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: autotune-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: autotune}
subjects: [{kind: ServiceAccount, name: autotune-nightly}]
