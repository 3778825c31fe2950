# A head without GPUs and two workers with four each, all on the image that the Dockerfile builds. First:
#   kubectl create secret generic ray-token --from-literal=token="$(openssl rand -hex 32)"
# Then, on the head's pod:
#   autotune run --model Qwen/Qwen3-32B --gpus 8 --ray-address auto
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: autotune
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams: {num-gpus: "0", include-dashboard: "false", disable-usage-stats: "true"}
    template:
      spec:
        # A Service named vllm in the namespace would otherwise set VLLM_PORT, which vLLM reads as its own.
        enableServiceLinks: false
        containers:
          - name: head
            image: registry.example/autotune:0.1.0
            env: &environment
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: ray-token, key: token}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: huggingface, key: token, optional: true}
            # KubeRay's own probes ask Ray's dashboard, which this image does not have.
            readinessProbe: &probe
              exec: {command: [sh, -c, "grep -qx raylet /proc/[0-9]*/comm"]}
            livenessProbe: {<<: *probe, initialDelaySeconds: 120}
            volumeMounts:
              - {name: study, mountPath: /study}
              - &bootstrap {name: bootstrap, mountPath: /root/ray_bootstrap_config.yaml, subPath: config}
        volumes:
          - name: study
            persistentVolumeClaim: {claimName: autotune}
          - &bootstrap_volume {name: bootstrap, configMap: {name: ray-bootstrap}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: worker
              image: registry.example/autotune:0.1.0
              env: *environment
              readinessProbe: *probe
              livenessProbe: {<<: *probe, initialDelaySeconds: 120}
              resources:
                limits: {nvidia.com/gpu: "4", cpu: "32", memory: 256Gi}
              volumeMounts: [*bootstrap]
          volumes: [*bootstrap_volume]
---
# With this file in its HOME, Ray does not ask the cloud's metadata addresses who it is.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-bootstrap
data:
  config: "{}"
