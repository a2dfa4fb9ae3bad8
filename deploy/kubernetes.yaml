# Not run on a cluster. Set the image to where you pushed it, and provide the claim `foxfire-models`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: foxfire
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: foxfire}
  template:
    metadata:
      labels: {app: foxfire}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would arrive as FOXFIRE_* variables.
      terminationGracePeriodSeconds: 45 # More than the drain and the grace together.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: foxfire
          image: registry.example.com/foxfire:0.1.0
          args:
            - serve
            - /models
            - --drain-seconds=10 # After SIGTERM it still answers, while the Service stops sending to it.
            - --grace-seconds=30
            - --log-format=json
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          startupProbe: # The server is live before it downloads or loads a model, however long those take.
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe: # Fails while a model is broken, so a bad rollout stops and the old pods stay.
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: # The number of compute threads follows the CPU limit.
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: foxfire-models, readOnly: true}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: foxfire
spec:
  selector: {app: foxfire}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: foxfire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: foxfire}
