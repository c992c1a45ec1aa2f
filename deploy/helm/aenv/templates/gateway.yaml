{{- $name := include "aenv.name" . }}
{{- $it := list . "gateway" }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "aenv.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "aenv.labels" $it | nindent 8 }}
      annotations:
        checksum/secret: {{ pick .Values.secret "databaseUrl" "adminKey" | toJson | sha256sum }}
    spec:
      {{- include "aenv.pod" (list . $gateway) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "aenv.selector" $it | nindent 14 }}
      containers:
        - name: gateway
          {{- include "aenv.image" . | nindent 10 }}
          args:
            - serve
            - --role=gateway
            - "--listen=[::]:8000"
            - --allow-plain-http
            {{- with .Values.ingress.domain }}
            - --domain={{ . }}:443
            {{- end }}
            {{- include "aenv.flags" $gateway.settings | indent 12 }}
          env:
            {{- include "aenv.secretVariable" (list . "AENV_DATABASE" "database-url") | nindent 12 }}
            {{- include "aenv.secretVariable" (list . "AENV_ADMIN_KEY" "admin-key") | nindent 12 }}
            {{- range $gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # New requests still come until every proxy has heard that the pod is going.
            preStop:
              exec: { command: [sleep, "5"] }
          {{- include "aenv.unprivileged" . | nindent 10 }}
          resources: {{ toJson $gateway.resources }}
          volumeMounts: {{ toJson $gateway.volumeMounts }}
      volumes: {{ toJson $gateway.volumes }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  selector: {{- include "aenv.selector" $it | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "aenv.selector" $it | nindent 6 }}
