# Not run on a cluster. Set the image to where you pushed it, and storageUri to a model repository.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: foxfire
spec:
  annotations: {prometheus.kserve.io/port: "8080", prometheus.kserve.io/path: /metrics}
  supportedModelFormats:
    - {name: onnx, version: "1"}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/foxfire:0.1.0
      args:
        - serve
        - /mnt/models # Or "{{.Name}}=/mnt/models", to serve the one model there under the service's name.
        - --http-port=8080
        - --grpc-port=9000
        - --drain-seconds=10
        - --grace-seconds=30
        - --log-format=json
      ports: # KServe routes one port. For gRPC: {name: h2c, containerPort: 9000}.
        - {containerPort: 8080, protocol: TCP}
      livenessProbe: # The server is live before it downloads or loads a model, however long those take.
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 20
        timeoutSeconds: 5
      readinessProbe: # Fails while a model is broken, so a bad rollout stops and the old pods stay.
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: cache, mountPath: /cache}
  volumes:
    - name: cache
      emptyDir: {}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
  annotations: {serving.kserve.io/deploymentMode: RawDeployment}
spec:
  predictor:
    minReplicas: 2
    enableServiceLinks: false
    terminationGracePeriodSeconds: 45 # More than the drain and the grace together.
    model:
      runtime: foxfire
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://foxfire-models/
