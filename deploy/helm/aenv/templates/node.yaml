{{- $name := include "aenv.name" . }}
{{- $it := list . "node" }}
{{- $node := .Values.node }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-node
  labels: {{- include "aenv.labels" $it | nindent 4 }}
  annotations: {{ toJson $node.serviceAccountAnnotations }}
{{- if hasPrefix "system-" $node.priorityClassName }}
---
# Some clusters, such as GKE's, admit a system priority only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}-node
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  hard: { pods: 1G }
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [{{ quote $node.priorityClassName }}] }
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-node
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  # One at a time, so that the others can take its sandboxes, and never two on one data directory.
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "aenv.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "aenv.labels" $it | nindent 8 }}
      annotations:
        checksum/secret: {{ omit .Values.secret "adminKey" | toJson | sha256sum }}
        # Karpenter takes a machine that has only DaemonSets for empty.
        karpenter.sh/do-not-disrupt: "true"
        prometheus.io/scrape: "true"
        prometheus.io/port: "7001"
    spec:
      {{- include "aenv.pod" (list . $node) | nindent 6 }}
      serviceAccountName: {{ $name }}-node
      # At SIGTERM a node drains itself.
      terminationGracePeriodSeconds: {{ int $node.drainSeconds }}
      containers:
        - name: node
          {{- include "aenv.image" . | nindent 10 }}
          args:
            - serve
            - --role=node
            - {{ printf "--store=%s" (required "store.url must name the shared store" .Values.store.url) | quote }}
            - "--cluster-listen=[::]:7000"
            - "--listen=[::]:7001"
            {{- if $node.registryLogins }}
            - --registry-logins=/etc/aenv/logins/.dockerconfigjson
            {{- end }}
            {{- with ($node.resources.limits).memory }}
            {{- if not (hasKey $node.settings "memory-limit") }}
            - --memory-limit={{ include "aenv.sandboxMemory" . }}
            {{- end }}
            {{- end }}
            {{- include "aenv.flags" $node.settings | indent 12 }}
          env:
            - name: AENV_NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            {{- include "aenv.secretVariable" (list . "AENV_DATABASE" "database-url") | nindent 12 }}
            {{- include "aenv.secretVariable" (list . "AWS_ACCESS_KEY_ID" "aws-access-key-id") | nindent 12 }}
            {{- include "aenv.secretVariable" (list . "AWS_SECRET_ACCESS_KEY" "aws-secret-access-key") | nindent 12 }}
            {{- if .Values.cache.enabled }}
            - { name: AENV_APT_PROXY, value: "http://{{ $name }}-cache:3142" }
            - { name: AENV_PYTHON_INDEX, value: "http://{{ $name }}-cache:3143/simple" }
            - { name: AENV_NPM_REGISTRY, value: "http://{{ $name }}-cache:3144" }
            {{- end }}
            {{- with .Values.store.region }}
            - { name: AWS_REGION, value: {{ quote . }} }
            {{- end }}
            {{- with .Values.store.endpoint }}
            - { name: AWS_ENDPOINT_URL, value: {{ quote . }} }
            {{- end }}
            {{- range $node.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: cluster, containerPort: 7000 }
            - { name: http, containerPort: 7001 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart of the container ends its sandboxes.
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
            failureThreshold: 30
          # For KVM, mounts, network namespaces and cgroups.
          securityContext: { privileged: true }
          resources: {{ toJson $node.resources }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/aenv }
            {{- if $node.registryLogins }}
            - { name: logins, mountPath: /etc/aenv/logins, readOnly: true }
            {{- end }}
            {{- range $node.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: data
          hostPath:
            path: {{ $node.dataDir | default (printf "/var/lib/aenv-%s-%s" .Release.Namespace $name) | quote }}
            type: DirectoryOrCreate
        {{- with $node.registryLogins }}
        - { name: logins, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- range $node.volumes }}
        - {{ toJson . }}
        {{- end }}
