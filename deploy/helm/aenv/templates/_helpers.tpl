{{/* It leaves room for the longest ending, within the 63 characters of a label. */}}
{{- define "aenv.name" -}}
{{ ternary .Release.Name (printf "%s-aenv" .Release.Name) (contains "aenv" .Release.Name) | trunc 46 | trimSuffix "-" }}
{{- end }}

{{/* This and the next take a list: the context, and a component. */}}
{{- define "aenv.selector" -}}
app.kubernetes.io/name: aenv
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "aenv.labels" -}}
{{ include "aenv.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "aenv.image" -}}
image: {{ printf "%s:%s" (required "image.repository must say where the image is" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes a list: the context, and the values of a role. */}}
{{- define "aenv.pod" -}}
{{- $role := last . -}}
automountServiceAccountToken: false
# A service called aenv would set variables that look like settings.
enableServiceLinks: false
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") ($role.nodeSelector | default dict) | toJson }}
{{- with $role.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $role.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "aenv.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* Takes a list: the context, a variable, and the secret's key. */}}
{{- define "aenv.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ (first .).Values.secret.existing | default (include "aenv.name" (first .)) | quote }}
      key: {{ last . }}
      optional: {{ hasPrefix "aws-" (last .) }}
{{- end }}

{{/* A map of settings as flags. Helm reads every number as a float, and Kubernetes expands `$(`. */}}
{{- define "aenv.flags" -}}
{{- range $name, $given := . }}
{{- range $value := ternary $given (list $given) (kindIs "slice" $given) }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- {{ printf "--%s" $name | quote }}
{{- end }}
{{- else if kindIs "string" $value }}
- {{ printf "--%s=%s" $name $value | replace "$" "$$" | quote }}
{{- else if not (kindIs "invalid" $value) }}
- {{ printf "--%s=%s" $name (toJson $value) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* In MiB. The rest of a pod's memory is for the server, the disk daemon and their cache. */}}
{{- define "aenv.sandboxMemory" -}}
{{- if not (regexMatch "^[0-9]+[MGT]i$" (toString .)) }}
{{- fail "write node.resources.limits.memory as a whole number of Mi, Gi or Ti" }}
{{- end }}
{{- div (mul 9 (regexFind "[0-9]+" . | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .))) 10 }}
{{- end }}
