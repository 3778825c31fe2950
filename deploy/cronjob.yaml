# The image is the one that the Dockerfile builds. The claim holds nightly.yaml, the history and the weights.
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
      activeDeadlineSeconds: 21600
      template:
        spec:
          restartPolicy: Never
          # A Service named vllm in the namespace would otherwise set VLLM_PORT, which vLLM reads as its own.
          enableServiceLinks: false
          # The pause container then collects the engines' orphans.
          shareProcessNamespace: true
          containers:
            - name: autotune
              image: registry.example/autotune:0.1.0
              args: [nightly, /study/nightly.yaml]
              env:
                - {name: HF_HOME, value: /study/huggingface}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                limits: {nvidia.com/gpu: "8"}
              volumeMounts:
                - {name: study, mountPath: /study}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: study
              persistentVolumeClaim: {claimName: autotune}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 16Gi}
