{{/*
Ties each pool to a worker group. Returns, as YAML, the args with the placement filled in, and the groups.
A pod offers one unit of "pool:NAME" for each pool that it holds, and each replica of that pool takes one.
*/}}
{{- define "omni.plan" -}}
{{- $args := deepCopy .Values.args }}
{{- $_ := required "args.model is required: pass a file from values/, or --set args.model=ID" $args.model }}
{{- /* Every client of a pod is on another machine. rayservice.yaml checks that the service stays in the cluster. */}}
{{- if not (or .Values.secrets.apiKey.name (hasKey $args "allow_anonymous")) }}
  {{- $_ := set $args "allow_anonymous" true }}
{{- end }}
{{- $stages := $args.stages | default dict }}
{{- $pools := dict "ingress" ($args.ingress | default dict) }}
{{- /* A replica that is being replaced takes connections until its pod's readiness probe has failed. */}}
{{- $_ := mergeOverwrite $pools.ingress (dict "host" "0.0.0.0" "port" 8001 "lame_duck_s" 15) }}
{{- $_ := set (set $args "stages" $stages) "ingress" $pools.ingress }}
{{- range $name := list "listener" "encoder" "thinker" "talker" "vocoder" }}
  {{- $stage := get $stages $name | default dict }}
  {{- $isLeftOut := and (hasKey $stage "model") (not $stage.model) }}
  {{- $isRemote := hasKey $stage "base_url" }}
  {{- if and (not $isLeftOut) (not $isRemote) (or (has $name $.Values.stages) (hasKey $stages $name) (hasKey $.Values.groups $name)) }}
    {{- $_ := set $stages $name $stage }}
    {{- $_ := set $pools $name $stage }}
    {{- if kindIs "map" $stage.prefill }}
      {{- $_ := set $pools (print $name "_prefill") $stage.prefill }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $members := dict }}
{{- range $name, $_ := .Values.groups }}
  {{- if not (hasKey $pools $name) }}{{ fail (printf "groups.%s: args has no such prefill block" $name) }}{{ end }}
{{- end }}
{{- range $name, $pool := $pools }}
  {{- $joins := (get $.Values.groups $name | default dict).joins }}
  {{- if and $joins (or (not (hasKey $pools $joins)) (get $.Values.groups $joins | default dict).joins) }}
    {{- fail (printf "groups.%s.joins: %s has no group of its own" $name $joins) }}
  {{- end }}
  {{- $host := $joins | default $name }}
  {{- $_ := set $members $host (set (get $members $host | default dict) $name $pool) }}
{{- end }}

{{- $groups := dict }}
{{- range $host, $held := $members }}
  {{- $group := deepCopy $.Values.groupDefaults }}
  {{- range $key, $value := get $.Values.groups $host | default dict }}{{ $_ := set $group $key $value }}{{ end }}
  {{- $offers := dict }}
  {{- $cpus := 0.0 }}{{ $gpus := 0.0 }}{{ $fractions := 0.0 }}{{ $min := 1 }}{{ $max := 1 }}
  {{- range $name, $pool := $held }}
    {{- if ne $name "ingress" }}
      {{- /* Left open, these would follow from the GPUs that have joined so far, and from the node's cores. */}}
      {{- $_ := set $pool "gpus" (float64 ($pool.gpus | default 0)) }}
      {{- $_ := set $pool "threads" ($pool.threads | default (max 1 (div $group.cpus (len $held)))) }}
      {{- $gpus = addf $gpus $pool.gpus }}
      {{- if lt $pool.gpus 1.0 }}{{ $fractions = addf $fractions $pool.gpus }}{{ end }}
    {{- end }}
    {{- $cpus = addf $cpus ($pool.cpus | default 0) }}
    {{- $_ := set $pool "resources" (set ($pool.resources | default dict) (print "pool:" $name) 1) }}
    {{- /* The autoscaler starts a pod only if its group declares all that the replica asks for. */}}
    {{- range $key, $amount := $pool.resources }}
      {{- $_ := set $offers $key (addf $amount (get $offers $key | default 0)) }}
    {{- end }}
    {{- with $pool.accelerator_type }}{{ $_ := set $offers (print "accelerator_type:" .) 1 }}{{ end }}
    {{- $replicas := $pool.replicas | default 1 }}
    {{- if not (kindIs "map" $replicas) }}{{ $replicas = dict "min" $replicas }}{{ end }}
    {{- $min = max $min $replicas.min }}
    {{- $max = max $max $replicas.min $replicas.max }}
  {{- end }}
  {{- if gt $fractions 1.0 }}{{ fail (printf "groups.%s: its pools' shares of a GPU add up to more than one" $host) }}{{ end }}
  {{- if gt $cpus (float64 $group.cpus) }}{{ fail (printf "groups.%s.cpus: its pools ask for %v" $host $cpus) }}{{ end }}
  {{- $pods := merge ($group.pods | default dict | deepCopy) (dict "min" $min) }}
  {{- /* A spare pod lets a new replica start before the old one stops. In a shared pod, the others would stay behind. */}}
  {{- $alone := eq (len $held) 1 }}
  {{- $spare := ternary 1 0 (and $alone (eq $gpus 0.0)) }}
  {{- $_ := set $pods "max" ($pods.max | default (max (add $max $spare) $pods.min)) }}
  {{- range $pool := $held }}
    {{- if kindIs "invalid" $pool.rolling }}{{ $_ := set $pool "rolling" (and $alone (gt (int $pods.max) (int $max))) }}{{ end }}
  {{- end }}
  {{- if lt (int $pods.max) (int (max $min $pods.min)) }}
    {{- fail (printf "groups.%s.pods.max: at least %d pods are needed" $host (max $min $pods.min)) }}
  {{- end }}
  {{- $_ := set (set $offers "CPU" $group.cpus) "GPU" $gpus }}
  {{- range $key, $amount := $offers }}{{ $_ := set $offers $key (ceil $amount | int | toString) }}{{ end }}
  {{- $derived := dict "pods" $pods "offers" $offers "gpus" (int $offers.GPU) "hasIngress" (hasKey $held "ingress") }}
  {{- $_ := set $groups $host (mergeOverwrite $group $derived) }}
{{- end }}
{{- toYaml (dict "args" $args "groups" $groups) }}
{{- end }}
