apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 1
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      containers:
        - name: vllm
          image: localhost/standin:1
          command: [vllm, serve, /srv/example/model]
          args: [--max-num-seqs, "16"]
          resources:
            limits: {nvidia.com/gpu: 1}
