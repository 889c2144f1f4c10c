# Replicas of the Docker image, a GPU each, behind one Service. docs/scaling.md has the steps.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: darkserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: # a cluster whose GPUs are all taken has no room for an extra pod
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app: darkserve
  template:
    metadata:
      labels:
        app: darkserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # runtimeClassName: nvidia # needed where that class exists, as on k3s; refused elsewhere, as on GKE
      # Or the Service's name would set DARKSERVE_PORT, to tcp://ADDRESS:8000.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # the pause below, --upload-timeout, --deadline, and 10 s
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # the image's user, who writes to the cache
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      volumes:
        - name: cache # compiled kernels and downloaded weights
          emptyDir: {} # lasts through a container's restarts. To last through a pod's, replace it with:
          # persistentVolumeClaim: {claimName: darkserve-cache}, for a ReadWriteMany claim
      containers:
        - name: darkserve
          image: registry.example.com/darkserve:0.3.0
          env:
            - name: DARKSERVE_MODEL
              value: codes
            - name: DARKSERVE_DEVICE
              value: cuda
            - name: DARKSERVE_PRECISION
              value: fp16
            - name: DARKSERVE_LOG_FORMAT
              value: json
            - name: DARKSERVE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: darkserve
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          volumeMounts:
            - name: cache
              mountPath: /cache
          resources:
            requests: # they fit the smallest T4 and L4 nodes, which have 4 cores and 16 GB
              cpu: "3"
              memory: 8Gi
              nvidia.com/gpu: "1"
            limits: # the workers, threads and memory for requests follow these
              cpu: "8"
              memory: 8Gi
              nvidia.com/gpu: "1"
          startupProbe: # a new pod compiles its kernels
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # not /readyz: the server restarts a failed engine by itself
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # SIGTERM closes the port at once, so let the Service drop the pod first
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: darkserve
spec:
  selector:
    app: darkserve
  ports:
    - name: http
      port: 8000
      targetPort: http
