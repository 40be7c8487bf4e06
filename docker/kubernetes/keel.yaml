apiVersion: apps/v1
kind: Deployment
metadata:
  name: keel
spec:
  selector:
    matchLabels: {app: keel}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for a spare GPU
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: {app: keel}
    spec:
      enableServiceLinks: false # otherwise the Service sets KEEL_PORT to tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 50 # the preStop delay, then up to 25 s of draining
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: keel
          image: keel
          env:
            - name: KEEL_API_KEY
              valueFrom:
                secretKeyRef: {name: keel, key: api-key}
            - {name: KEEL_MAX_STREAMS, value: "256"} # see Sizing in docs/operations.md
            - {name: KEEL_FRONT_ENDS, value: "2"} # the default follows a CPU limit, but not a request
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {nvidia.com/gpu: 1, memory: 12Gi}
          startupProbe: # allows 30 minutes for the model download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # a high failureThreshold, because Keel restarts its own engine
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
          lifecycle:
            preStop: # new requests get 503 after SIGTERM, so wait for endpoint removal first
              exec: {command: [sleep, "15"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: uploads, mountPath: /tmp}
      volumes:
        - name: cache # with a ReadWriteMany claim here, new pods skip the model download
          emptyDir: {sizeLimit: 20Gi}
        - name: uploads
          emptyDir: {sizeLimit: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: keel
spec:
  selector: {app: keel}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keel
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: keel}
