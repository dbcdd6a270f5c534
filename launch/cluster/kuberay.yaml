# NOT RUN: this manifest has never been applied to a Kubernetes cluster.
#
# It needs KubeRay 1.6 or later, and an image with this package and ray[default] in place of orchestrator:latest.
#   kubectl apply -f launch/cluster/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator
spec:
  entrypoint: python -m orchestrator.launch --executor ray --device cuda -tp 2 -dp 2 --placement-timeout-s 600
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata: &labelled
      labels: {app: orchestrator}
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image orchestrator:latest
          env: &environment
            - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  rayClusterSpec:
    authOptions: {mode: token}
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: *labelled
        spec:
          containers:
            - name: head
              image: *image
              env: *environment
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpus  # One pod holds one replica.
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *labelled
          spec:
            containers:
              - name: worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "2"}
---
# Ray's token does not cover the ranks' collectives, so only the job's own pods and the operator may reach these pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orchestrator
spec:
  podSelector:
    matchLabels: {app: orchestrator}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: orchestrator}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
