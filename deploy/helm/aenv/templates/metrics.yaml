{{- $metrics := .Values.metrics }}
{{- if $metrics.podMonitor }}
{{- range $role := ternary (list "node") (list "node" "gateway") (empty $metrics.gatewayKeySecret) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "aenv.name" $ }}-{{ $role }}
  labels: {{ merge (include "aenv.labels" (list $ $role) | fromYaml) $metrics.podMonitorLabels | toJson }}
spec:
  selector:
    matchLabels: {{- include "aenv.selector" (list $ $role) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      {{- if eq $role "gateway" }}
      authorization:
        credentials: { name: {{ quote $metrics.gatewayKeySecret }}, key: key }
      {{- end }}
{{- end }}
{{- else if values $metrics | compact }}
{{- fail "the other values of metrics need metrics.podMonitor" }}
{{- end }}
