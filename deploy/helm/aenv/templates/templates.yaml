{{- $lines := list }}
{{- range $name, $image := .Values.templates }}
{{- if $image }}
{{- $lines = append $lines (printf "%s %s" $image $name) }}
{{- end }}
{{- end }}
{{- if $lines }}
apiVersion: batch/v1
kind: Job
metadata:
  # A job cannot be changed, so each revision has its own.
  name: {{ include "aenv.name" . }}-templates-{{ .Release.Revision }}
  labels: {{- include "aenv.labels" (list . "templates") | nindent 4 }}
spec:
  # It fails until a gateway and a node are ready.
  backoffLimit: 20
  template:
    metadata:
      labels: {{- include "aenv.labels" (list . "templates") | nindent 8 }}
    spec:
      {{- include "aenv.pod" (list . .Values.gateway) | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: templates
          {{- include "aenv.image" . | nindent 10 }}
          command: [sh, -c, printenv TEMPLATES | aenv pull --file -]
          env:
            - { name: TEMPLATES, value: {{ join "\n" $lines | quote }} }
            - { name: AENV_URL, value: "http://{{ include "aenv.name" . }}:8000" }
            {{- include "aenv.secretVariable" (list . "AENV_API_KEY" "admin-key") | nindent 12 }}
          {{- include "aenv.unprivileged" . | nindent 10 }}
          resources:
            requests: { cpu: 10m, memory: 32Mi }
{{- end }}
